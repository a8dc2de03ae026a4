/* Device memory in anonymous files, which can be mapped more than once and by other processes. A
   file starts with a header, in a page of its own. */

#define FILE_HEADER_SIZE 65536

struct memory_file_header {
  enum { FILE_OF_ALLOCATION = 0x616c6c6f, FILE_OF_POOL = 0x706f6f6c } type;
  uint64_t size;
  CUmemAllocationProp properties;
};

/* Returns a file descriptor. The file is sparse, and has `header.size` bytes after its header. */
static int create_memory_file(struct memory_file_header header) {
  const int descriptor = syscall(SYS_memfd_create, "cudagate-device-memory", 1 /* MFD_CLOEXEC */);
  if (descriptor < 0 || ftruncate(descriptor, FILE_HEADER_SIZE + header.size) ||
      pwrite(descriptor, &header, sizeof header, 0) != sizeof header)
    exit_on_system_error("create", "a file for device memory");
  return descriptor;
}

/* `address` is null, or where the mapping must be. */
static uint8_t *map_memory_file(int descriptor, uint64_t offset, uint64_t size, void *address) {
  void *data = mmap(address, size, PROT_READ | PROT_WRITE, MAP_SHARED | (address ? MAP_FIXED : 0),
                    descriptor, FILE_HEADER_SIZE + offset);
  if (data == MAP_FAILED) exit_on_system_error("map", "a file of device memory");
  return data;
}

/* `output` points to the `int` that gets a new file descriptor. */
static CUresult export_memory_file(int descriptor, void *output, CUmemAllocationHandleType type) {
  if (!output || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return CUDA_ERROR_INVALID_VALUE;
  return (*(int *)output = dup(descriptor)) < 0 ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}

/* Reads the rest of `*header` if its `type` is right. Returns a new file descriptor, or -1. */
static int import_memory_file(void *handle, CUmemAllocationHandleType handle_type,
                              struct memory_file_header *header) {
  const unsigned expected_type = header->type;
  const bool is_valid = handle_type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR &&
                        pread((intptr_t)handle, header, sizeof *header, 0) == sizeof *header &&
                        header->type == expected_type &&
                        is_valid_device(header->properties.location.id);
  return is_valid ? fcntl((intptr_t)handle, F_DUPFD_CLOEXEC, 0) : -1;
}

static void note_shared_memory(void) {
  record_message((struct event){.kind = "unchecked"},
                 "races between processes that share device memory are not detected");
}
