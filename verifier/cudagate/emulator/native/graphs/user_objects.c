/* User objects: host resources with a reference count, whose references a graph can own. */

struct CUuserObject_st {
  struct handle handle;
  CUhostFn destructor;
  void *data;
  uint64_t reference_count;
};

/* An element of a graph's list. */
struct user_reference {
  CUuserObject object;
  uint64_t count;
  struct user_reference *next;
};

static struct handle_pool user_object_pool = {"user object", 0x6c69766575736572,
                                              sizeof(struct CUuserObject_st)};

static CUresult check_user_object(CUuserObject object, unsigned count) {
  return count && count <= INT_MAX ? check_object(&user_object_pool, object)
                                   : CUDA_ERROR_INVALID_VALUE;
}

static void release_user_object(CUuserObject object, uint64_t count) {
  if (object->reference_count -= count) return;
  destroy_handle(&user_object_pool, object);
  call_host_function(object->destructor, object->data);
}

/* Returns the element of `*list` for `object`, which it adds if necessary. */
static struct user_reference *get_user_reference(struct user_reference **list,
                                                 CUuserObject object) {
  while (*list && (*list)->object != object) list = &(*list)->next;
  if (!*list) (*list = allocate_zeroed(sizeof **list))->object = object;
  return *list;
}

static void copy_user_references(struct user_reference **list,
                                 const struct user_reference *source) {
  for (; source; source = source->next) {
    if (!source->count) continue;
    get_user_reference(list, source->object)->count += source->count;
    source->object->reference_count += source->count;
  }
}

static void release_user_references(struct user_reference *list) {
  for (struct user_reference *next; list; list = next) {
    if (list->count) release_user_object(list->object, list->count);
    next = list->next;
    free(list);
  }
}

API cuUserObjectCreate(CUuserObject *object, void *data, CUhostFn destructor, unsigned count,
                       unsigned flags) {
  REQUIRE_DRIVER;
  if (!object || !destructor || !count || count > INT_MAX ||
      flags != CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    return CUDA_ERROR_INVALID_VALUE;
  *object = create_handle(&user_object_pool);
  (*object)->destructor = destructor;
  (*object)->data = data;
  (*object)->reference_count = count;
  return CUDA_SUCCESS;
}

API cuUserObjectRetain(CUuserObject object, unsigned count) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(check_user_object(object, count));
  object->reference_count += count;
  return CUDA_SUCCESS;
}

API cuUserObjectRelease(CUuserObject object, unsigned count) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(check_user_object(object, count));
  if (count > object->reference_count) return CUDA_ERROR_INVALID_VALUE;
  release_user_object(object, count);
  return CUDA_SUCCESS;
}
