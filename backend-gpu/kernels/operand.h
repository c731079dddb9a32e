// A matrix of any type and strides, with its scales.

template <int DTYPE, int DOWN, int ACROSS, int RULE, bool TILED> struct Operand {
  const Element<DTYPE>* data;
  i64 row_stride, column_stride, matrix_stride;
  const void* scales;
  i64 down_stride, across_stride, scales_per_matrix;

  // An Index of 32 bits is cheaper, where it is enough.
  template <class Index = i64> DEVICE Index scale_index(i64 matrix, int row, int column) const {
    const Index block = scale_block_of<TILED ? 128 : DOWN>(row) * (Index)down_stride + scale_block_of<TILED ? 128 : ACROSS>(column) * (Index)across_stride;
    return matrix * scales_per_matrix + block + (TILED ? in_scale_tile(row) + scale_block_of<32>(column) % 4 : 0);
  }

  template <class Index = i64> DEVICE float scale(i64 matrix, int row, int column) const {
    const Index index = scale_index<Index>(matrix, row, column);
    if constexpr (RULE == 0) return 1;
    else if constexpr (RULE >= MX_CEIL || TILED) return ((const e8m0*)scales)[index];
    else return ((const float*)scales)[index];
  }

  DEVICE const Element<DTYPE>* at(i64 matrix, int row, int column) const {
    return data + matrix * matrix_stride + row * row_stride + column * column_stride;
  }
};

// That of the constants whose names start with X.
#define OPERAND(X) Operand<X, X##_DOWN, X##_ACROSS, X##_RULE, X##_TILED>
