// Quantizes two matrices in this program's own memory, and multiplies them.
//
//   cc example.c -I include -L lib -lfp8_c -Wl,-rpath,"$PWD/lib"

#include <stdio.h>
#include <stdlib.h>

#include "fp8_c.h"

static void check(Fp8Status status) {
  if (status == FP8_STATUS_OK) return;
  fprintf(stderr, "error: %s\n", fp8_last_error());
  exit(1);
}

// On a GPU the memory would come from `cudaMalloc`, or from your framework.
static Fp8View matrix(Fp8Host *host, Fp8DType dtype, uint64_t rows, uint64_t columns, Fp8Scaling scaling) {
  Fp8View view = {.size = sizeof view, .dtype = dtype, .rank = 2, .shape = {rows, columns}, .scales.scaling = scaling};
  uint64_t bytes, scale_bytes;
  check(fp8_lay_out(host, &view, &bytes, &scale_bytes));
  view.buffer = (Fp8Buffer)malloc(bytes);
  if (scale_bytes) view.scales.buffer = (Fp8Buffer)malloc(scale_bytes);
  return view;
}

// The FP8 copy of a matrix that is full of `value`.
static Fp8View quantized(Fp8Host *host, uint64_t rows, uint64_t columns, float value, Fp8Unit unit) {
  Fp8View x = matrix(host, FP8_DTYPE_F32, rows, columns, (Fp8Scaling){0});
  for (uint64_t i = 0; i < rows * columns; i++) ((float *)x.buffer)[i] = value;
  Fp8View quantized = matrix(host, FP8_DTYPE_E4M3FN, rows, columns, (Fp8Scaling){unit, FP8_SCALE_RULE_POWER_OF_TWO});
  check(fp8_run(host, FP8_OP_QUANTIZE, &(Fp8Quantize){.size = sizeof(Fp8Quantize), .x = &x, .outputs.rows = &quantized}));
  return quantized;
}

int main(int count, char **arguments) {
  Fp8Host *host;
  Fp8Stream stream = 0; // On a GPU, your `cudaStream_t` or `hipStream_t`.
  check(fp8_open(count > 1 ? arguments[1] : "cpu", 0, NULL, &stream, &host));
  Fp8DeviceInfo info = {.size = sizeof info};
  check(fp8_info(host, &info));
  if (!info.host_memory) return fprintf(stderr, "error: %s cannot read what `malloc` gives\n", info.name.bytes), 1;

  Fp8View x = quantized(host, 4, 200, 0.5f, FP8_UNIT_BLOCK_1X128);
  Fp8View w = quantized(host, 2, 200, 3.0f, FP8_UNIT_BLOCK_128X128);
  Fp8View y = matrix(host, FP8_DTYPE_F32, 4, 2, (Fp8Scaling){0});
  check(fp8_run(host, FP8_OP_GEMM, &(Fp8Gemm){.size = sizeof(Fp8Gemm), .a = &x, .b = &w, .out = &y}));
  check(fp8_wait(host));

  printf("y[3][1] = %g\n", ((float *)y.buffer)[7]);
  fp8_close(host);
}
