// ACL's element types and layouts.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

namespace cann {

enum aclDataType : int {};
using Dims = std::vector<int64_t>;

constexpr int kND = 2, kNZ = 29;

// NCHW, NHWC, ND, NCDHW and NCL only name the axes; the other formats rearrange the elements.
inline bool is_private_format(int format) {
  return format != 0 && format != 1 && format != kND && format != 30 && format != 47;
}

struct ElementType {
  int code;
  const char* torch_name;
  int64_t bytes;
};

inline ElementType element_type(aclDataType dtype) {
  static constexpr ElementType kTypes[] = {{0, "float32", 4},    {1, "float16", 2},      {2, "int8", 1},
                                           {3, "int32", 4},      {4, "uint8", 1},        {6, "int16", 2},
                                           {7, "uint16", 2},     {8, "uint32", 4},       {9, "int64", 8},
                                           {10, "uint64", 8},    {11, "float64", 8},     {12, "bool", 1},
                                           {16, "complex64", 8}, {17, "complex128", 16}, {27, "bfloat16", 2}};
  for (const auto& type : kTypes)
    if (type.code == dtype) return type;
  return {dtype, "undefined", 1};
}

inline int64_t product(const Dims& dims) {
  int64_t count = 1;
  for (int64_t size : dims) count *= size;
  return count;
}

// Copies [..., rows, columns] to or from FRACTAL_NZ, whose shape is [..., columns / c0, rows / 16, 16, c0].
inline void convert_nz(char* plain, const Dims& shape, char* nz, const Dims& nz_shape, int64_t bytes,
                       bool to_nz) {
  const int64_t columns = shape.back(), rows = shape.size() > 1 ? shape.end()[-2] : 1;
  const int64_t c0 = nz_shape.back(), padded_rows = nz_shape.end()[-3] * 16, blocks = nz_shape.end()[-4];
  if (to_nz) memset(nz, 0, product(nz_shape) * bytes);
  for (int64_t row = 0, total = columns ? product(shape) / columns : 0; row < total; ++row) {
    for (int64_t block = 0; block < blocks; ++block) {
      char* in_plain = plain + (row * columns + block * c0) * bytes;
      char* in_nz = nz + ((row / rows * blocks + block) * padded_rows + row % rows) * c0 * bytes;
      memcpy(to_nz ? in_nz : in_plain, to_nz ? in_plain : in_nz, std::min(c0, columns - block * c0) * bytes);
    }
  }
}

}  // namespace cann
