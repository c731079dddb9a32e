// A matrix of any type and strides, read one value at a time with its scale applied.

template <int DTYPE, int DOWN, int ACROSS, int RULE> struct Operand {
  const Element<DTYPE>* data;
  i64 row_stride, column_stride, matrix_stride;
  const void* scales;
  i64 down_stride, across_stride, scales_per_matrix;

  DEVICE float scale(i64 matrix, int row, int column) const {
    const i64 index = matrix * scales_per_matrix + unit_of<DOWN>(row) * down_stride + unit_of<ACROSS>(column) * across_stride;
    if constexpr (RULE == 0) return 1;
    else if constexpr (RULE >= MX_CEIL) return ((const e8m0*)scales)[index];
    else return ((const float*)scales)[index];
  }

  DEVICE const Element<DTYPE>* at(i64 matrix, int row, int column) const {
    return data + matrix * matrix_stride + row * row_stride + column * column_stride;
  }

  DEVICE float operator()(i64 matrix, int row, int column) const { return *at(matrix, row, column) * scale(matrix, row, column); }
};
