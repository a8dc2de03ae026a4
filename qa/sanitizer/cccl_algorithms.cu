// Runs the algorithm that argv[1] names, at sizes that leave partial tiles, and compares its result
// with the host's. Outputs and temporary storage start uninitialized.
#include <thrust/execution_policy.h>
#include <thrust/extrema.h>
#include <thrust/merge.h>
#include <thrust/partition.h>
#include <thrust/reduce.h>
#include <thrust/scan.h>
#include <thrust/set_operations.h>
#include <thrust/sort.h>
#include <thrust/unique.h>

#include <algorithm>
#include <cub/cub.cuh>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <vector>

using std::vector;
#define HOST_DEVICE __host__ __device__
#define ALL(values) (values).begin(), (values).end()
#define REQUIRE(condition) \
  if (!(condition)) fprintf(stderr, "line %d: expected %s\n", __LINE__, #condition), exit(1)
#define RUN_CUB(function, ...)                                        \
  {                                                                   \
    size_t size = 0;                                                  \
    REQUIRE(!cub::function(nullptr, size, __VA_ARGS__));              \
    REQUIRE(!cub::function(allocate<char>(size), size, __VA_ARGS__)); \
  }

static std::map<std::string, void (*)(int)> cases;
#define CASE(name)                                     \
  static void run_##name(int count);                   \
  static auto name##_case = cases[#name] = run_##name; \
  static void run_##name(int count)

// It has 7 bytes of padding after `key`, and 6 after `tag`.
struct Padded {
  char key;
  long long value;
  short tag;
  Padded() = default;
  HOST_DEVICE Padded(int seed) : key(seed % 100), value(seed), tag(seed % 7) {}
  HOST_DEVICE bool operator<(const Padded &other) const { return key < other.key; }
  HOST_DEVICE bool operator==(const Padded &other) const {
    return key == other.key && value == other.value && tag == other.tag;
  }
  HOST_DEVICE Padded operator+(const Padded &other) const {
    Padded sum;
    sum.key = key ^ other.key, sum.value = value + other.value, sum.tag = tag | other.tag;
    return sum;
  }
};

struct IsSmall {
  template <class T>
  HOST_DEVICE bool operator()(const T &value) const {
    return value < T(40);
  }
};

template <class T>
static T *allocate(size_t count) {
  T *pointer;
  REQUIRE(!cudaMalloc(&pointer, std::max<size_t>(count, 1) * sizeof(T)));
  return pointer;
}

template <class T>
static T *upload(const vector<T> &values) {
  T *pointer = allocate<T>(values.size());
  REQUIRE(!cudaMemcpy(pointer, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  return pointer;
}

template <class T>
static vector<T> download(const T *pointer, size_t count) {
  vector<T> values(count);
  REQUIRE(!cudaMemcpy(values.data(), pointer, count * sizeof(T), cudaMemcpyDeviceToHost));
  return values;
}

template <class T>
static bool is_equal(const T *pointer, const vector<T> &expected) {
  return download(pointer, expected.size()) == expected;
}

template <class T>
static vector<T> draw_values(int count, int limit = 100) {
  static std::mt19937 generator;
  vector<T> values;
  while (count--) values.push_back(T(generator() % limit));
  return values;
}

template <class T>
static vector<T> sort_values(vector<T> values) {
  std::stable_sort(ALL(values));
  return values;
}

template <class T>
static vector<T> scan_values(vector<T> values) {
  std::partial_sum(ALL(values), values.begin());
  return values;
}

template <class T>
static vector<T> select_small(const vector<T> &values) {
  vector<T> selected;
  std::copy_if(ALL(values), std::back_inserter(selected), IsSmall());
  return selected;
}

template <class T>
static vector<T> sum_runs(const vector<int> &keys, const vector<T> &values) {
  vector<T> sums;
  for (size_t index = 0; index < keys.size(); index++)
    if (index && keys[index] == keys[index - 1])
      sums.back() = sums.back() + values[index];
    else
      sums.push_back(values[index]);
  return sums;
}

template <class T>
static vector<T> scan_runs(const vector<int> &keys, vector<T> values) {
  for (size_t index = 1; index < keys.size(); index++)
    if (keys[index] == keys[index - 1]) values[index] = values[index - 1] + values[index];
  return values;
}

// Segments that are empty, short and long.
static vector<int> create_offsets(int count) {
  vector<int> offsets{0};
  for (int size = 0; offsets.back() < count; size = size * 3 + 1)
    offsets.push_back(std::min(offsets.back() + size, count));
  return offsets;
}

template <class T>
static vector<T> sort_segments(vector<T> values, const vector<int> &offsets) {
  for (size_t index = 1; index < offsets.size(); index++)
    std::sort(values.begin() + offsets[index - 1], values.begin() + offsets[index]);
  return values;
}

CASE(radix_sort_keys) {
  auto keys = draw_values<float>(count, 1 << 20);
  float *output = allocate<float>(count);
  RUN_CUB(DeviceRadixSort::SortKeys, upload(keys), output, count);
  REQUIRE(is_equal(output, sort_values(keys)));
}

CASE(radix_sort_padded_values) {
  auto values = draw_values<Padded>(count);
  vector<short> keys;
  for (auto value : values) keys.push_back(value.key);
  Padded *output = allocate<Padded>(count);
  RUN_CUB(DeviceRadixSort::SortPairs, upload(keys), allocate<short>(count), upload(values), output,
          count);
  REQUIRE(is_equal(output, sort_values(values)));
}

CASE(merge_sort_padded) {
  auto keys = draw_values<Padded>(count, 1000);
  Padded *data = upload(keys);
  RUN_CUB(DeviceMergeSort::StableSortKeys, data, count, thrust::less<Padded>());
  REQUIRE(is_equal(data, sort_values(keys)));
}

CASE(merge_sort_pairs) {
  auto keys = draw_values<int>(count);
  int *values = upload(keys);
  RUN_CUB(DeviceMergeSort::SortPairs, upload(keys), values, count, thrust::less<int>());
  REQUIRE(is_equal(values, sort_values(keys)));
}

CASE(segmented_sort) {
  auto keys = draw_values<int>(count), offsets = create_offsets(count);
  int *output = allocate<int>(count), *bounds = upload(offsets);
  RUN_CUB(DeviceSegmentedSort::SortKeys, upload(keys), output, count, offsets.size() - 1, bounds,
          bounds + 1);
  REQUIRE(is_equal(output, sort_segments(keys, offsets)));
}

CASE(segmented_radix_sort) {
  auto keys = draw_values<int>(count), offsets = create_offsets(count);
  int *output = allocate<int>(count), *bounds = upload(offsets);
  RUN_CUB(DeviceSegmentedRadixSort::SortKeys, upload(keys), output, count, offsets.size() - 1,
          bounds, bounds + 1);
  REQUIRE(is_equal(output, sort_segments(keys, offsets)));
}

CASE(scan) {
  auto values = draw_values<float>(count);
  float *output = allocate<float>(count);
  RUN_CUB(DeviceScan::InclusiveSum, upload(values), output, count);
  REQUIRE(is_equal(output, scan_values(values)));
}

CASE(scan_padded) {
  auto values = draw_values<Padded>(count);
  Padded *output = allocate<Padded>(count);
  RUN_CUB(DeviceScan::InclusiveScan, upload(values), output, thrust::plus<Padded>(), count);
  REQUIRE(is_equal(output, scan_values(values)));
}

CASE(scan_by_key) {
  auto keys = draw_values<int>(count, 2);
  auto values = draw_values<double>(count);
  double *output = allocate<double>(count);
  RUN_CUB(DeviceScan::InclusiveSumByKey, upload(keys), upload(values), output, count);
  REQUIRE(is_equal(output, scan_runs(keys, values)));
}

CASE(select_padded) {
  auto values = draw_values<Padded>(count);
  Padded *output = allocate<Padded>(count);
  RUN_CUB(DeviceSelect::If, upload(values), output, allocate<int>(1), count, IsSmall());
  REQUIRE(is_equal(output, select_small(values)));
}

CASE(select_unique_bytes) {
  auto values = draw_values<char>(count, 3);
  char *output = allocate<char>(count);
  RUN_CUB(DeviceSelect::Unique, upload(values), output, allocate<int>(1), count);
  values.erase(std::unique(ALL(values)), values.end());
  REQUIRE(is_equal(output, values));
}

CASE(partition) {
  auto values = draw_values<int>(count);
  int *output = allocate<int>(count);
  RUN_CUB(DevicePartition::If, upload(values), output, allocate<int>(1), count, IsSmall());
  REQUIRE(is_equal(output, select_small(values)));
}

CASE(reduce_padded) {
  auto values = draw_values<Padded>(count);
  Padded *output = allocate<Padded>(1);
  RUN_CUB(DeviceReduce::Reduce, upload(values), output, count, thrust::plus<Padded>(), Padded(0));
  REQUIRE(is_equal(output, {scan_values(values).back()}));
}

CASE(segmented_reduce) {
  auto values = draw_values<int>(count), offsets = create_offsets(count);
  int *output = allocate<int>(offsets.size() - 1), *bounds = upload(offsets);
  RUN_CUB(DeviceSegmentedReduce::Sum, upload(values), output, offsets.size() - 1, bounds,
          bounds + 1);
  REQUIRE(scan_values(download(output, offsets.size() - 1)).back() == scan_values(values).back());
}

CASE(reduce_by_key) {
  auto keys = draw_values<int>(count, 2);
  auto values = draw_values<double>(count);
  double *output = allocate<double>(count);
  RUN_CUB(DeviceReduce::ReduceByKey, upload(keys), allocate<int>(count), upload(values), output,
          allocate<int>(1), thrust::plus<double>(), count);
  REQUIRE(is_equal(output, sum_runs(keys, values)));
}

CASE(run_length_encode) {
  auto keys = draw_values<int>(count, 2);
  int *output = allocate<int>(count);
  RUN_CUB(DeviceRunLengthEncode::Encode, upload(keys), allocate<int>(count), output,
          allocate<int>(1), count);
  REQUIRE(is_equal(output, sum_runs(keys, vector<int>(count, 1))));
}

CASE(histogram) {
  auto samples = draw_values<float>(count);
  vector<int> expected(50);
  for (int sample : samples) expected[sample / 2]++;
  int *output = allocate<int>(50);
  RUN_CUB(DeviceHistogram::HistogramEven, upload(samples), output, 51, 0.f, 100.f, count);
  REQUIRE(is_equal(output, expected));
}

CASE(adjacent_difference) {
  auto values = draw_values<int>(count);
  int *data = upload(scan_values(values));
  RUN_CUB(DeviceAdjacentDifference::SubtractLeft, data, count, thrust::minus<int>());
  REQUIRE(is_equal(data, values));
}

CASE(thrust_max_element) {
  auto values = draw_values<double>(count, 1 << 20);
  double *data = upload(values);
  REQUIRE(thrust::max_element(thrust::device, data, data + count) - data ==
          std::max_element(ALL(values)) - values.begin());
}

CASE(thrust_merge) {
  auto values = sort_values(draw_values<int>(count)), expected = values;
  int *data = upload(values), *output = allocate<int>(count + count / 2);
  thrust::merge(thrust::device, data, data + count, data, data + count / 2, output);
  expected.insert(expected.end(), values.begin(), values.begin() + count / 2);
  REQUIRE(is_equal(output, sort_values(expected)));
}

CASE(thrust_set_intersection) {
  vector<int> first = sort_values(draw_values<int>(count)),
              second = sort_values(draw_values<int>(count)), expected;
  int *left = upload(first), *right = upload(second), *output = allocate<int>(count);
  thrust::set_intersection(thrust::device, left, left + count, right, right + count, output);
  std::set_intersection(ALL(first), ALL(second), std::back_inserter(expected));
  REQUIRE(is_equal(output, expected));
}

CASE(thrust_reduce_by_key_padded) {
  auto keys = draw_values<int>(count, 2);
  auto values = draw_values<Padded>(count);
  int *data = upload(keys);
  Padded *output = allocate<Padded>(count);
  thrust::reduce_by_key(thrust::device, data, data + count, upload(values), allocate<int>(count),
                        output);
  REQUIRE(is_equal(output, sum_runs(keys, values)));
}

CASE(thrust_unique_by_key) {
  auto keys = draw_values<int>(count, 3);
  int *data = upload(keys), *values = upload(keys);
  thrust::unique_by_key(thrust::device, data, data + count, values);
  keys.erase(std::unique(ALL(keys)), keys.end());
  REQUIRE(is_equal(values, keys));
}

CASE(thrust_stable_partition) {
  auto values = draw_values<short>(count);
  short *data = upload(values);
  thrust::stable_partition(thrust::device, data, data + count, IsSmall());
  std::stable_partition(ALL(values), IsSmall());
  REQUIRE(is_equal(data, values));
}

int main(int argc, char **argv) {
  REQUIRE(argc == 2 && cases.count(argv[1]));
  for (int count : {1, 37, 1000, 30011}) cases[argv[1]](count);
}
