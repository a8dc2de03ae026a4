// Probes of the limits and the error codes of the runtime API.
#pragma once
#include "harness.cuh"

CASE(api_zero_grid) {
  do_nothing<<<0, 32>>>();
  finish_launch();
}

CASE(api_large_block) {
  do_nothing<<<1, 1025>>>();
  finish_launch();
}

CASE(api_large_block_z) {
  do_nothing<<<1, dim3(1, 1, 65)>>>();
  finish_launch();
}

CASE(api_large_grid_y) {
  do_nothing<<<dim3(1, 65536), 1>>>();
  finish_launch();
}

CASE(api_shared_without_opt_in) {
  use_dynamic_shared<<<1, 32, 49153>>>(upload_sequence(32));
  finish_launch();
}

CASE(api_shared_opt_in_limit) {
  for (int size : {232448, 232449})
    SHOW(cudaFuncSetAttribute(use_dynamic_shared, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              size));
}

CASE(api_function_attributes) {
  cudaFuncAttributes attributes{};
  cudaFuncGetAttributes(&attributes, use_many_registers);
  printf("registers=%d max_threads=%d ptx=%d binary=%d ", attributes.numRegs,
         attributes.maxThreadsPerBlock, attributes.ptxVersion, attributes.binaryVersion);
}

CASE(api_occupancy) {
  int block_count = 0;
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&block_count, use_many_registers, 128, 0);
  printf("blocks=%d ", block_count);
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&block_count, increment, 256, 0);
  printf("blocks=%d ", block_count);
}

CASE(api_double_free) {
  int *data = upload_sequence(8);
  SHOW(cudaFree(data));
  SHOW(cudaFree(data));
  SHOW(cudaFree(nullptr));
}

CASE(api_free_interior) { SHOW(cudaFree(upload_sequence(8) + 1)); }

CASE(api_malloc_zero) {
  void *data = &data;
  SHOW(cudaMalloc(&data, 0));
  printf("null=%d ", !data);
}

CASE(api_malloc_huge) {
  void *data;
  SHOW(cudaMalloc(&data, 1ull << 50));
  SHOW(cudaGetLastError());
  SHOW(cudaGetLastError());
}

CASE(api_malloc_alignment) {
  void *data;
  size_t bits = 0;
  for (int i = 0; i < 8; i++) {
    cudaMalloc(&data, 3 + i);
    bits |= (size_t)data;
  }
  printf("low_bits=%zu ", bits & 255);
}

CASE(api_copy_overrun) {
  static int host[4096];
  SHOW(cudaMemcpy(host, upload_sequence(8), 36, cudaMemcpyDeviceToHost));
}

CASE(api_copy_wrong_direction) {
  int host[8] = {};
  SHOW(cudaMemcpy(host, upload_sequence(8), 32, cudaMemcpyHostToDevice));
}

CASE(api_memset_overrun) { SHOW(cudaMemset(upload_sequence(8), 0, 33)); }

CASE(api_invalid_device) { SHOW(cudaSetDevice(9)); }

CASE(api_sticky_error) {
  increment<<<1, 1>>>(nullptr);
  finish_launch();
  void *data;
  SHOW(cudaMalloc(&data, 4));
  SHOW(cudaGetLastError());
  SHOW(cudaDeviceSynchronize());
}

CASE(api_event_not_recorded) {
  cudaEvent_t start, stop;
  cudaEventCreate(&start);
  cudaEventCreate(&stop);
  float ms;
  SHOW(cudaEventQuery(start));
  SHOW(cudaEventElapsedTime(&ms, start, stop));
}

CASE(api_pointer_attributes) {
  int host;
  cudaPointerAttributes attributes{};
  SHOW(cudaPointerGetAttributes(&attributes, &host));
  printf("type=%d ", attributes.type);
  cudaPointerGetAttributes(&attributes, upload_sequence(8) + 1);
  printf("type=%d ", attributes.type);
}

CASE(api_device_attributes) {
  for (int i = 1; i < 148; i++) {
    int value;
    if (i != 33 && i != 34 && i != 50 && !cudaDeviceGetAttribute(&value, (cudaDeviceAttr)i, 0))
      printf("%d:%d ", i, value);
  }
}
