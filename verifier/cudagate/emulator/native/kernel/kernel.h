/* The interface of the executor, which runs compiled kernels. The caller serializes all calls. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The descriptors that codegen/descriptors.py writes. Every field has 8 bytes, and a list ends
   with an element of which only the first field exists, and is zero. */

struct warp;
struct launch_values;

/* Where the active lanes go next: `taken_lanes` to the block `taken`, and the rest to `other`. */
struct branch {
  uint32_t taken, other, taken_lanes;
};
#define BLOCK_EXITED 0xffffffffu
#define BLOCK_SUSPENDED 0xfffffffeu

typedef struct branch block_function(struct warp *warp, const struct launch_values *values,
                                     uint32_t mask, uint32_t block);

struct parameter {
  uint64_t size, offset;
};

struct array {
  const char *name;
  uint64_t size, alignment;
  uint64_t start; /* the low bits of its address */
};

struct kernel {
  const char *name;
  const struct parameter *parameters;
  uint64_t max_threads;         /* from .maxntid or .reqntid; 0 if it has neither */
  uint64_t required_block[3];   /* from .reqntid; zeros if it has none */
  uint64_t required_cluster[3]; /* from .reqnctapercluster; zeros if it has none */
  uint64_t requires_cluster;    /* from .explicitcluster */
  uint64_t max_cluster_size;    /* from .maxclusterrank; 0 if it has none */
  uint64_t variable_count;      /* it uses this many of the first variables of its `struct code` */
  const struct array *shared_arrays, *local_arrays;
  block_function *const *block_functions;
  const uint8_t *sites;
  uint64_t site_count, frame_size, uniform_size;
};

/* `size` bytes at `offset` get those of `variables[variable] + addend`, from `first_byte` on. */
struct relocation {
  uint64_t size, offset, first_byte, variable, addend;
};

/* A __device__ or __constant__ variable. The bytes after `initial_size` are zero. */
struct variable {
  const char *name;
  uint64_t size, initial_size;
  const uint8_t *initial_bytes;
  uint64_t is_managed;
  const struct relocation *relocations;
};

struct code {
  const struct kernel *kernel; /* null in the code of a variable */
  const struct variable *variables;
};

/* Memory. A device address is `allocation number << ALLOCATION_SHIFT | offset`, so an access that
   leaves its allocation does not reach the next one, and the host cannot dereference it. */

#define ALLOCATION_SHIFT 40

enum strong_access { STRONG_READ = 1, STRONG_WRITE = 2, STRONG_RESULT_IS_USED = 4 };

/* The latest accesses of each granule of some memory (races.c). */
struct shadow {
  uint32_t *writes, *reads;
  uint32_t last_write, last_read, generation, granule_shift;
  struct storage *next;     /* in the list of its history */
  uint32_t strong_accesses; /* `enum strong_access` flags of the latest launch that accessed it */
};

struct storage {
  uint8_t *data;
  uint64_t size;
  struct shadow shadow;
  uint64_t accessed_start, accessed_end; /* enclose what kernels accessed since their last reset */
  uint8_t *overrides; /* null, or an `enum override` for each word (definedness.c) */
  bool has_undefined_overrides;
  uint32_t pitch, row_size; /* of a pitched allocation; otherwise 0 */
};

enum region_kind { REGION_DEVICE, REGION_PINNED, REGION_MANAGED, REGION_REGISTERED };

/* An allocation. Except for REGION_DEVICE, its address is the host address of its data. */
struct region {
  struct storage storage; /* `data` is null once a device allocation is freed */
  uint64_t address;
  enum region_kind kind;
  bool is_in_heap;                   /* allocated by a kernel */
  bool is_array;                     /* a CUDA array, or one level of a mipmapped one */
  int device;                        /* INTERNAL_REGION if the executor created it */
  uint32_t denied_devices; /* has bit `1 << device` for each device that cannot access it */
  bool has_external_data;  /* which `destroy_region` does not free */
  bool is_reserved;        /* it keeps its address while it has no data */
  bool is_part;            /* an accessible range of a reservation of virtual memory */
  struct region *next_part; /* the first part of such a reservation, or the next one of a part */
  /* Only the driver uses the rest. */
  bool follows_peer_access;
  struct CUmemPoolHandle_st *pool;
  struct footprint_list *footprints;
};
#define INTERNAL_REGION (-1)

static inline bool is_virtual_reservation(const struct region *region) {
  return region->is_reserved && !region->pool;
}

/* Returns null if there is no memory for it. New memory is uninitialized, unless the program
   provides it as `external_data`. */
struct region *create_region(enum region_kind kind, uint64_t size, void *external_data);
/* Returns a reserved device region without data, or null. */
struct region *create_reservation(uint64_t size);
/* Gives a reserved region uninitialized data, until `destroy_region`. Returns false on failure. */
bool commit_region(struct region *region);
/* The list of device regions, live or freed, starts and ends with null. It has no parts. */
struct region *get_next_device_region(const struct region *previous);
void mark_uninitialized(uint8_t *data, uint64_t size);
void destroy_region(struct region *region);
/* Returns the device allocation, live or freed, with the number of `address`, or else the host
   region that contains `address`, or else null. */
struct region *find_region(uint64_t address);
/* Returns a host region that has a byte in this range, or null. */
struct region *find_overlapping_host_region(uint64_t address, uint64_t size);
/* Call this after the host has written defined bytes to a region. */
void mark_initialized(struct region *region, uint64_t offset, uint64_t size);
/* Returns whether nothing has written the element of `size` bytes at `offset`. */
bool is_uninitialized(const struct region *region, uint64_t offset, unsigned size);

/* Launches. */

enum check {
  CHECK_DATA_RACE = 1,
  CHECK_UNINITIALIZED_READ = 2,
  CHECK_INVALID_SYNC = 4,
  CHECK_STACK_OVERFLOW = 8,
};

struct finding {
  const char *kind; /* such as "data-race"; null if the emulator does not support the operation */
  int result;       /* the CUresult of a fault, which ends the launch; otherwise 0 */
  const char *file; /* empty if `line` is a line of the PTX */
  unsigned line;
  char message[700];
};

struct launch {
  const struct kernel *kernel;
  void *const *arguments;
  const uint64_t *variable_addresses;
  uint32_t grid[3], block[3], dynamic_shared_size;
  uint32_t device_bit;           /* `1 << device` */
  uint32_t arch;                 /* such as 80 */
  uint32_t multiprocessor_count; /* at least 1 */
  uint32_t stack_limit;          /* cudaLimitStackSize */
  uint32_t checks;               /* `enum check` flags */
  uint64_t heap_limit;           /* cudaLimitMallocHeapSize */
  uint32_t cluster[3];           /* in blocks; zeros if the launch has no cluster dimension */
  bool is_cooperative;
  void (*report_finding)(const struct launch *launch, const struct finding *finding);
  void (*prepare_region)(struct region *region); /* before its first access with a race check */
};

#define MAX_BLOCK_THREADS 1024
#define MAX_CLUSTER_SIZE 16

uint64_t get_static_shared_size(const struct kernel *kernel);
/* Returns the `result` of the finding that ended the launch, or 0. */
int run_launch(const struct launch *launch);

/* The accesses of launches with CHECK_DATA_RACE (footprints.c). */

/* A strong access is volatile or atomic. */
enum access_type { ACCESS_NONE, ACCESS_READ, ACCESS_STRONG, ACCESS_WRITE };

/* Identifies the accesses of one launch, until later accesses to the same bytes replace them. */
struct stamp_range {
  uint32_t generation, first, end;
};

/* These two describe the latest launch. The list of regions starts and ends with null. */
struct stamp_range get_launch_stamps(void);
struct region *get_next_accessed_region(const struct region *previous);
/* Returns the access at offset `start`, and lowers `*end` to where that type of access ends. */
enum access_type find_access_run(const struct region *region, struct stamp_range stamps,
                                 uint64_t start, uint64_t *end);
