/* The attributes of a launch. The driver and the runtime have the same IDs and the same layout. */

enum launch_attribute_id {
  ATTRIBUTE_IGNORE = 0,
  ATTRIBUTE_ACCESS_POLICY_WINDOW = 1,
  ATTRIBUTE_COOPERATIVE = 2,
  ATTRIBUTE_SYNCHRONIZATION_POLICY = 3,
  ATTRIBUTE_CLUSTER_DIMENSION = 4,
  ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE = 5,
  ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
  ATTRIBUTE_PRIORITY = 8,
  ATTRIBUTE_MEM_SYNC_DOMAIN_MAP = 9,
  ATTRIBUTE_MEM_SYNC_DOMAIN = 10,
  ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION = 11,
  ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT = 14,
  ATTRIBUTE_NVLINK_UTIL_CENTRIC_SCHEDULING = 16,
};

struct launch_attribute {
  enum launch_attribute_id id;
  uint32_t padding, value[16];
};

/* `attributes` is an array of CUlaunchAttribute or cudaLaunchAttribute. */
static CUresult apply_launch_attributes(struct launch *launch, const void *attributes,
                                        unsigned attribute_count) {
  if (attribute_count && !attributes) return CUDA_ERROR_INVALID_VALUE;
  for (const struct launch_attribute *attribute = attributes; attribute_count--; attribute++) {
    switch (attribute->id) {
      case ATTRIBUTE_COOPERATIVE: launch->is_cooperative = attribute->value[0]; break;
      case ATTRIBUTE_CLUSTER_DIMENSION:
        memcpy(launch->cluster, attribute->value, sizeof launch->cluster);
        break;
      /* These affect only performance, or permit an overlap that a GPU need not perform. */
      case ATTRIBUTE_IGNORE:
      case ATTRIBUTE_ACCESS_POLICY_WINDOW:
      case ATTRIBUTE_SYNCHRONIZATION_POLICY:
      case ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE:
      case ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
      case ATTRIBUTE_PRIORITY:
      case ATTRIBUTE_MEM_SYNC_DOMAIN_MAP:
      case ATTRIBUTE_MEM_SYNC_DOMAIN:
      case ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION:
      case ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT:
      case ATTRIBUTE_NVLINK_UTIL_CENTRIC_SCHEDULING: break;
      default:
        return REPORT_UNSUPPORTED(NO_SITE, "the emulator does not support launch attribute %u",
                                  (unsigned)attribute->id);
    }
  }
  return CUDA_SUCCESS;
}
