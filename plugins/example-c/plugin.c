// A plugin in host memory that brings quantization and FP8 GEMMs. The CPU backend runs whatever it refuses.
//
//   gcc -O2 -shared -fPIC -I fp8-core/include plugins/example-c/plugin.c -lm -o libfp8_plugin_example.so

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "fp8.h"

static _Thread_local const char *error = "";

static Fp8Status fail(Fp8Status status, const char *why) { return error = why, status; }

// ---- Numbers

typedef struct {
  int mantissa_bits, least_exponent;
  float largest;
} Format;

static Format format_of(const Fp8View *view) {
  return view->dtype == FP8_DTYPE_E4M3FN ? (Format){3, -6, 448} : (Format){2, -14, 57344};
}

static uint32_t bits(float x) { return (union { float from; uint32_t to; }){x}.to; }
static float from_bits(uint32_t x) { return (union { uint32_t from; float to; }){x}.to; }

static float round_to_bf16(float x) {
  return isnan(x) ? NAN : from_bits((bits(x) + 0x7FFF + (bits(x) >> 16 & 1)) & 0xFFFF0000);
}

// Saturates, and rounds to nearest even. A mantissa that rounds up to 2 carries into the exponent.
static uint8_t encode(float x, Format f) {
  float size = fminf(fabsf(x), f.largest);
  int exponent = ilogbf(fmaxf(size, ldexpf(1, f.least_exponent)));
  int mantissa = (int)rintf(ldexpf(size, f.mantissa_bits - exponent));
  return (signbit(x) ? 0x80 : 0) | (((exponent - f.least_exponent) << f.mantissa_bits) + mantissa);
}

static float decode(uint8_t code, Format f) {
  int one = 1 << f.mantissa_bits, field = (code & 0x7F) / one, mantissa = code % one + (field ? one : 0);
  float size = ldexpf(mantissa, f.least_exponent + (field ? field - 1 : 0) - f.mantissa_bits);
  if (size > f.largest) size = (code & 0x7F) == 0x7C ? INFINITY : NAN;
  return code & 0x80 ? -size : size;
}

// ---- Views. Buffers are addresses here, and every view is a matrix.

static void *element(const Fp8View *view, uint64_t row, uint64_t column, uint64_t bytes) {
  return (char *)view->buffer + view->offset + (row * view->strides[0] + column * view->strides[1]) * bytes;
}

static float load(const Fp8View *view, uint64_t row, uint64_t column) {
  if (view->dtype == FP8_DTYPE_F32) return *(float *)element(view, row, column, 4);
  return from_bits((uint32_t)*(uint16_t *)element(view, row, column, 2) << 16);
}

static void store(const Fp8View *view, uint64_t row, uint64_t column, float value) {
  if (view->dtype == FP8_DTYPE_F32) *(float *)element(view, row, column, 4) = value;
  else *(uint16_t *)element(view, row, column, 2) = bits(round_to_bf16(value)) >> 16;
}

static uint64_t unit_size(const Fp8View *view, int axis) {
  uint32_t size = axis ? view->scales.scaling.unit.columns : view->scales.scaling.unit.rows;
  return size ? size : view->shape[axis];
}

// The scale of the block that holds an element, in the dense layout.
static float *scale(const Fp8View *view, uint64_t row, uint64_t column) {
  uint64_t width = unit_size(view, 1), across = (view->shape[1] + width - 1) / width;
  return (float *)(view->scales.buffer + view->scales.offset) + row / unit_size(view, 0) * across + column / width;
}

// ---- Kernels

static void quantize(const Fp8View *x, const Fp8View *quantized) {
  uint64_t rows = quantized->shape[0], columns = quantized->shape[1], height = unit_size(quantized, 0), width = unit_size(quantized, 1);
  Format format = format_of(quantized);
  for (uint64_t top = 0; top < rows; top += height)
    for (uint64_t left = 0; left < columns; left += width) {
      uint32_t amax = 0; // The bits of magnitudes sort as they do, with NaN on top.
      for (uint64_t i = top; i < rows && i < top + height; i++)
        for (uint64_t j = left; j < columns && j < left + width; j++) {
          uint32_t size = bits(fabsf(round_to_bf16(load(x, i, j))));
          if (size > amax) amax = size;
        }
      float factor = format.largest / fmaxf(from_bits(amax), 1e-12f);
      if (quantized->scales.scaling.rule == FP8_SCALE_RULE_POWER_OF_TWO) factor = from_bits(bits(factor) & 0xFF800000);
      *scale(quantized, top, left) = isfinite(from_bits(amax)) ? 1 / factor : NAN;
      for (uint64_t i = top; i < rows && i < top + height; i++)
        for (uint64_t j = left; j < columns && j < left + width; j++)
          *(uint8_t *)element(quantized, i, j, 1) = encode(round_to_bf16(load(x, i, j)) * factor, format);
    }
  for (uint64_t i = 0; i < rows; i++)
    memset((char *)element(quantized, i, 0, 1) + columns, 0, -columns % FP8_ROW_ALIGNMENT);
}

// Writes the packed values of a quantized tensor, and returns their end.
static float *dequantize(const Fp8View *quantized, float *values) {
  for (uint64_t i = 0; i < quantized->shape[0]; i++)
    for (uint64_t j = 0; j < quantized->shape[1]; j++)
      *values++ = decode(*(uint8_t *)element(quantized, i, j, 1), format_of(quantized)) * *scale(quantized, i, j);
  return values;
}

static void gemm(const Fp8Gemm *op, float *a) {
  float *b = dequantize(op->a, a);
  dequantize(op->b, b);
  uint64_t depth = op->a->shape[1];
  for (uint64_t i = 0; i < op->out->shape[0]; i++)
    for (uint64_t j = 0; j < op->out->shape[1]; j++) {
      double sum = 0;
      for (uint64_t k = 0; k < depth; k++) sum += a[i * depth + k] * b[j * depth + k];
      store(op->out, i, j, op->accumulate ? load(op->out, i, j) + (float)sum : (float)sum);
    }
}

// ---- Ops. The host has checked each against its contract.

// A newer host's struct is longer, and can be served only while all that it adds is zero.
static int understood(const void *sized, uint64_t known) {
  for (uint64_t i = known; i < *(const uint64_t *)sized; i++)
    if (((const char *)sized)[i]) return 0;
  return 1;
}

static int is_matrix(const Fp8View *view) { return understood(view, sizeof *view) && view->rank == 2; }

static int is_float(const Fp8View *view) {
  return is_matrix(view) && (view->dtype == FP8_DTYPE_F32 || view->dtype == FP8_DTYPE_BF16);
}

static int is_quantized(const Fp8View *view) {
  Fp8Scaling scaling = view->scales.scaling;
  return is_matrix(view) && (view->dtype == FP8_DTYPE_E4M3FN || view->dtype == FP8_DTYPE_E5M2) &&
         (scaling.rule == FP8_SCALE_RULE_ANY || scaling.rule == FP8_SCALE_RULE_POWER_OF_TWO) &&
         scaling.unit.rows != FP8_UNIT_GROUP && scaling.unit.columns != FP8_UNIT_GROUP &&
         view->scales.layout == FP8_SCALE_LAYOUT_DENSE;
}

static Fp8Status prepare(Fp8Device, Fp8OpCode code, const void *arguments, Fp8Plan *plan, uint64_t *workspace_bytes) {
  *plan = *workspace_bytes = 0;
  if (code == FP8_OP_QUANTIZE) {
    const Fp8Quantize *op = arguments;
    const Fp8Outputs *to = &op->outputs;
    if (understood(op, sizeof *op) && is_float(op->x) && !op->groups && !to->fixed_amax && !to->seen_amax &&
        (!to->rows || is_quantized(to->rows)) && (!to->transposed || is_quantized(to->transposed)))
      return FP8_STATUS_OK;
  } else if (code == FP8_OP_GEMM) {
    const Fp8Gemm *op = arguments;
    if (understood(op, sizeof *op) && is_quantized(op->a) && is_quantized(op->b) && is_float(op->out) && !op->groups &&
        !op->addend && !op->swiglu && !op->thin_a) {
      *workspace_bytes = (op->a->shape[0] + op->b->shape[0]) * op->a->shape[1] * sizeof(float);
      return FP8_STATUS_OK;
    }
  }
  return fail(FP8_STATUS_UNSUPPORTED, "it only quantizes and multiplies single matrices with f32 scales");
}

static Fp8Status launch(Fp8Device, Fp8Stream, Fp8Plan, Fp8OpCode code, const void *arguments,
                        const Fp8View *workspace) {
  if (code == FP8_OP_GEMM) return gemm(arguments, element(workspace, 0, 0, 1)), FP8_STATUS_OK;
  const Fp8Quantize *op = arguments;
  Fp8View flipped = *op->x;
  flipped.strides[0] = op->x->strides[1], flipped.strides[1] = op->x->strides[0];
  if (op->outputs.rows) quantize(op->x, op->outputs.rows);
  if (op->outputs.transposed) quantize(&flipped, op->outputs.transposed);
  return FP8_STATUS_OK;
}

// ---- The device. Work is done when its call returns, so a stream is nothing, and an event is a time.

static Fp8Status open_device(uint32_t ordinal, const Fp8DeviceOptions *options, Fp8Device *device) {
  if (ordinal > 0) return fail(FP8_STATUS_UNAVAILABLE, "it has one device");
  if (!understood(options, sizeof *options) || options->flavor > FP8_FLAVOR_OCP)
    return fail(FP8_STATUS_UNSUPPORTED, "it computes in OCP's formats, and has no newer options");
  return *device = 0, FP8_STATUS_OK;
}

static Fp8Status info(Fp8Device, Fp8DeviceInfo *info) {
  // The memory is what it lets a run plan with. An older host has room for fewer fields.
  Fp8DeviceInfo all = {.size = info->size, .name = {"An example in C"}, .architecture = {"c"},
                       .flavor = FP8_FLAVOR_OCP, .scale_layout = FP8_SCALE_LAYOUT_DENSE, .host_memory = 1,
                       .total_memory = 4ull << 30, .free_memory = 4ull << 30};
  return memcpy(info, &all, all.size < sizeof all ? all.size : sizeof all), FP8_STATUS_OK;
}

static Fp8Status allocate(Fp8Device, uint64_t bytes, Fp8Buffer *buffer) {
  *buffer = (Fp8Buffer)aligned_alloc(256, (bytes / 256 + 1) * 256);
  return *buffer ? FP8_STATUS_OK : fail(FP8_STATUS_OUT_OF_MEMORY, "the machine has no more memory");
}

static Fp8Status upload(Fp8Device, Fp8Stream, Fp8Buffer to, uint64_t offset, const uint8_t *from, uint64_t bytes) {
  return memcpy((char *)to + offset, from, bytes), FP8_STATUS_OK;
}

static Fp8Status download(Fp8Device, Fp8Stream, Fp8Buffer from, uint64_t offset, uint8_t *to, uint64_t bytes) {
  return memcpy(to, (char *)from + offset, bytes), FP8_STATUS_OK;
}

static Fp8Status record_event(Fp8Device, Fp8Stream, Fp8Event *event) {
  struct timespec now;
  timespec_get(&now, TIME_UTC);
  return *event = now.tv_sec * 1000000000ull + now.tv_nsec, FP8_STATUS_OK;
}

static Fp8Status elapsed(Fp8Device, Fp8Event start, Fp8Event end, double *seconds) {
  return *seconds = (int64_t)(end - start) * 1e-9, FP8_STATUS_OK;
}

static const char *last_error(void) { return error; }
static Fp8Status device_count(uint32_t *count) { return *count = 1, FP8_STATUS_OK; }
static Fp8Status close_device(Fp8Device) { return FP8_STATUS_OK; }
static Fp8Status free_buffer(Fp8Device, Fp8Buffer buffer, uint64_t) { return free((void *)buffer), FP8_STATUS_OK; }
static Fp8Status create_stream(Fp8Device, Fp8Stream *stream) { return *stream = 0, FP8_STATUS_OK; }
static Fp8Status follow_event(Fp8Device, Fp8Stream, Fp8Event) { return FP8_STATUS_OK; }
static Fp8Status nothing(Fp8Device, uint64_t) { return FP8_STATUS_OK; }

const Fp8Backend *fp8_backend(void) {
  static const Fp8Backend table = {
      .major = FP8_MAJOR, .minor = FP8_MINOR, .size = sizeof table, .name = "example", .implements = 3,
      .last_error = last_error, .device_count = device_count, .open = open_device, .close = close_device, .info = info,
      .allocate = allocate, .free = free_buffer, .upload = upload, .download = download,
      .create_stream = create_stream, .destroy_stream = nothing, .wait = nothing,
      .record_event = record_event, .destroy_event = nothing, .follow_event = follow_event, .elapsed = elapsed,
      .prepare = prepare, .release = nothing, .launch = launch,
  };
  return &table;
}
