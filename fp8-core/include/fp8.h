// The plugin ABI of fp8. Generated from fp8-core/src/abi by fp8-core/tests/header.rs; do not edit.
//
// Zero a struct, then set its `size` to its `sizeof`. Zero means absent.

#ifndef FP8_H
#define FP8_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Each group of rows starts at a multiple of this, so that no block of scales, and no tile of a GEMM, spans two.
#define FP8_GROUP_ALIGNMENT 128

// The most axes that a view can have.
#define FP8_MAX_RANK 4

// Each row of a quantized view starts at a multiple of this many bytes, and is padded to one with zeros by whatever
// writes it. So a GEMM may sum over the padding, as tensor cores do.
#define FP8_ROW_ALIGNMENT 16

// Changes when something is removed or altered. A host refuses a plugin of another major version.
#define FP8_MAJOR 1

// Changes when something is added. Any two minor versions work together.
#define FP8_MINOR 3

// How a call ended. After anything but `OK`, the table's `last_error` has the reason.
typedef uint32_t Fp8Status;
// It worked.
#define FP8_STATUS_OK 0
// The request is well formed, and this backend does not serve it. The host may try another way.
#define FP8_STATUS_UNSUPPORTED 1
// The request breaks the ABI's contract.
#define FP8_STATUS_INVALID 2
// The device has no room.
#define FP8_STATUS_OUT_OF_MEMORY 3
// A driver, library or device is missing.
#define FP8_STATUS_UNAVAILABLE 4
// Anything else.
#define FP8_STATUS_FAILED 5

// A yes or no among an op's arguments.
typedef uint64_t Fp8Flag;

// Which pair of FP8 formats a device computes in. The same byte is worth half as much in FNUZ as in OCP.
typedef uint32_t Fp8Flavor;
// E4M3FN and E5M2: NVIDIA, and AMD from MI350 on.
#define FP8_FLAVOR_OCP 1
// E4M3FNUZ and E5M2FNUZ: MI300.
#define FP8_FLAVOR_FNUZ 2

// How to open a device. A backend that cannot honour an option answers `UNSUPPORTED`.
typedef struct Fp8DeviceOptions {
  uint64_t size;
  // The same inputs give the same bits in every run, so nothing is chosen by timing.
  Fp8Flag deterministic;
  // Use the plainest code: a CPU's reference path, or a GPU's portable kernels without vendor libraries.
  Fp8Flag plain;
  // The formats to compute in; if absent, the device's own.
  Fp8Flavor flavor;
  uint32_t reserved;
} Fp8DeviceOptions;

// An open device.
typedef uint64_t Fp8Device;

// Short UTF-8 text, padded with zeros.
typedef struct Fp8Name {
  uint8_t bytes[64];
} Fp8Name;

// The order of a matrix's scales in memory. A device says which it wants.
typedef uint32_t Fp8ScaleLayout;
// The grid of scale blocks, row by row.
#define FP8_SCALE_LAYOUT_DENSE 1
// What tensor cores load fastest: column by column where scale blocks are one row high, else row by row, with each
// such line padded with zeros to a multiple of 4 scales.
#define FP8_SCALE_LAYOUT_ALIGNED 2
// What Blackwell's matrix units read. Whatever the block, each 32 values of a row have their scale as an E8M0
// byte. The bytes of 128 x 128 values are a tile of 512, in which the `i`-th of row `r` is at
// `r % 32 * 16 + r / 32 * 4 + i`. Tiles lie row by row, and are padded with zeros.
#define FP8_SCALE_LAYOUT_TILED 3

// What an open device is, and what it wants.
typedef struct Fp8DeviceInfo {
  uint64_t size;
  // The product's name.
  struct Fp8Name name;
  // The instruction set, such as `sm_90` or `gfx942`.
  struct Fp8Name architecture;
  // The formats that it computes in. A view in another flavor is an error.
  Fp8Flavor flavor;
  // The order in which its kernels want scales.
  Fp8ScaleLayout scale_layout;
  // Buffers are host addresses, and a launch is complete when it returns. Another such backend may then run the ops
  // that this one lacks.
  Fp8Flag host_memory;
  // It has matrix units for FP8. Without them FP8 is emulated, with the same bytes.
  Fp8Flag native_fp8;
  // Bytes of memory.
  uint64_t total_memory;
  // Bytes of memory that could be allocated now.
  uint64_t free_memory;
  // The dense peak in BF16, in FLOP/s, if it is known.
  double peak_bf16;
  // The dense peak in FP8, in FLOP/s, if it is known.
  double peak_fp8;
  // The most bytes in one buffer, if there is such a limit.
  uint64_t max_allocation;
  // It is software that stands in for a GPU, and is used only when it is named.
  Fp8Flag simulated;
  // Its GEMM takes F16 as fast as BF16. Since version 1.3.
  Fp8Flag f16_gemm;
} Fp8DeviceInfo;

// An allocation. Where the device has addresses this is the address, so another framework's memory can be named.
typedef uint64_t Fp8Buffer;

// A queue of work that runs in order. This is the vendor's own handle, so another framework's stream can be named.
typedef uint64_t Fp8Stream;

// A point in a stream.
typedef uint64_t Fp8Event;

// The number of an op, which says how to read its argument struct.
typedef uint32_t Fp8OpCode;

// A prepared op.
typedef uint64_t Fp8Plan;

// The type of a view's elements.
typedef uint32_t Fp8DType;
// IEEE single precision.
#define FP8_DTYPE_F32 1
// The upper half of an f32.
#define FP8_DTYPE_BF16 2
// IEEE half precision.
#define FP8_DTYPE_F16 3
// Token ids and positions.
#define FP8_DTYPE_I32 4
// OCP's E4M3, up to 448.
#define FP8_DTYPE_E4M3FN 5
// OCP's E5M2, up to 57,344.
#define FP8_DTYPE_E5M2 6
// MI300's E4M3, up to 240.
#define FP8_DTYPE_E4M3FNUZ 7
// MI300's E5M2, up to 57,344.
#define FP8_DTYPE_E5M2FNUZ 8
// A power of two, as a scale.
#define FP8_DTYPE_E8M0 9
// Plain bytes, as in a workspace.
#define FP8_DTYPE_U8 10

// A scale block: the values of a matrix that share one scale. A size of 0 spans the whole axis, and [`Unit::GROUP`]
// one group.
typedef struct Fp8Unit {
  // The scale block's height.
  uint32_t rows;
  // The scale block's width.
  uint32_t columns;
} Fp8Unit;
// The size of a scale block that spans one expert's group of tokens. Its scale is stored again for every
// [`GROUP_ALIGNMENT`] of them, so a reader need not know the groups.
#define FP8_UNIT_GROUP UINT32_MAX
// One scale for the matrix.
#define FP8_UNIT_TENSOR (Fp8Unit){ .rows = 0, .columns = 0 }
// One scale per row.
#define FP8_UNIT_ROW (Fp8Unit){ .rows = 1, .columns = 0 }
// One scale per column.
#define FP8_UNIT_COLUMN (Fp8Unit){ .rows = 0, .columns = 1 }
// 128 neighbours in a row.
#define FP8_UNIT_BLOCK_1X128 (Fp8Unit){ .rows = 1, .columns = 128 }
// 128 neighbours in a column.
#define FP8_UNIT_BLOCK_128X1 (Fp8Unit){ .rows = 128, .columns = 1 }
// A square tile.
#define FP8_UNIT_BLOCK_128X128 (Fp8Unit){ .rows = 128, .columns = 128 }
// 32 neighbours in a row, as in MX.
#define FP8_UNIT_BLOCK_1X32 (Fp8Unit){ .rows = 1, .columns = 32 }
// 32 neighbours in a column.
#define FP8_UNIT_BLOCK_32X1 (Fp8Unit){ .rows = 32, .columns = 1 }

// How a scale block's largest magnitude becomes its scale.
typedef uint32_t Fp8ScaleRule;
// The multiplier is `largest / max(amax, 1e-12)`. Its reciprocal is stored, as f32.
#define FP8_SCALE_RULE_ANY 1
// As `ANY`, with the multiplier's mantissa cleared.
#define FP8_SCALE_RULE_POWER_OF_TWO 2
// The E8M0 byte `127 + ceil(log2(amax / largest))`. Nothing saturates.
#define FP8_SCALE_RULE_MX_CEIL 3
// The E8M0 byte `127 + floor(log2(amax)) - floor(log2(largest))`, as the OCP specification has it.
#define FP8_SCALE_RULE_MX_FLOOR 4

// How a matrix is scaled.
typedef struct Fp8Scaling {
  // Which values share a scale.
  struct Fp8Unit unit;
  // How that scale is chosen.
  Fp8ScaleRule rule;
} Fp8Scaling;

// The scales of a quantized view. All zero in any other view.
typedef struct Fp8Scales {
  // The allocation that holds them.
  Fp8Buffer buffer;
  // Bytes from its start; a multiple of 16.
  uint64_t offset;
  // Their scale blocks, in this view's own rows and columns, and their rule.
  struct Fp8Scaling scaling;
  // Their order.
  Fp8ScaleLayout layout;
} Fp8Scales;

// A typed, strided window on device memory.
//
// A view of an FP8 type is *quantized*: a matrix, or a stack of matrices that each have their own scales. An element
// stands for its decoded byte times the stored scale of its scale block.
typedef struct Fp8View {
  uint64_t size;
  // The allocation.
  Fp8Buffer buffer;
  // Bytes from its start to the first element.
  uint64_t offset;
  // The type of the elements.
  Fp8DType dtype;
  // The number of axes.
  uint32_t rank;
  // The length of each axis, outermost first; zero past `rank`.
  uint64_t shape[FP8_MAX_RANK];
  // Elements from one index to the next along each axis; zero past `rank`.
  uint64_t strides[FP8_MAX_RANK];
  // The scales, if the view is quantized.
  struct Fp8Scales scales;
} Fp8View;

// Some ranks that communicate, numbered from 0.
typedef uint64_t Fp8Group;

// How the ranks' values become one.
typedef uint32_t Fp8Reduction;
// Of f32, BF16 or i32.
#define FP8_REDUCTION_SUM 1
// Of i32 only, since engines disagree about NaN. The bits of magnitudes sort as i32, with NaN on top.
#define FP8_REDUCTION_MAX 2

// Consecutive elements of a vector that go to one rank, or come from it.
typedef struct Fp8Piece {
  // The other rank, which may be this one.
  uint64_t rank;
  // The first element.
  uint64_t start;
  // The number of elements. Not zero.
  uint64_t length;
} Fp8Piece;

// The collectives of a backend. Every function is present, and reports errors as the backend's own do.
//
// All ranks of a group make the same calls on it in the same order. A call with a stream is queued there like a launch.
// None is bound to notice that a rank has died, so the host watches the time.
//
// Views are packed vectors of one type, f32, BF16, i32 or bytes, and do not overlap. `counts` has each rank's share of
// the longer one, in elements. A share may be empty, and its view then has no elements and a null buffer.
typedef struct Fp8Collectives {
  // The size of this table in bytes.
  uint64_t size;
  // Waits for all `ranks`, and makes their group. An engine that must find them itself does so at `address`, which
  // is rank 0's `host:port`. A process joins once.
  Fp8Status (*join)(Fp8Device device, uint32_t rank, uint32_t ranks, const char *address, Fp8Group *all);
  // Makes a group of the ranks that give the same `color`, in their order.
  Fp8Status (*split)(Fp8Group group, uint32_t color, Fp8Group *part);
  // Ends a group whose work is done. The one that was joined goes last, and before its device.
  Fp8Status (*leave)(Fp8Group group);
  // Reduces `values` in place. Every rank gets the same bits.
  Fp8Status (*all_reduce)(Fp8Group group, Fp8Stream stream, const struct Fp8View *values, Fp8Reduction how);
  // Sums `from` over the ranks, and gives each its share in `to`.
  Fp8Status (*reduce_scatter)(Fp8Group group,
                              Fp8Stream stream,
                              const struct Fp8View *from,
                              const struct Fp8View *to,
                              const uint64_t *counts);
  // Puts each rank's share, `from`, in every rank's `to`.
  Fp8Status (*all_gather)(Fp8Group group,
                          Fp8Stream stream,
                          const struct Fp8View *from,
                          const struct Fp8View *to,
                          const uint64_t *counts);
  // Sends pieces of `from`, and receives pieces of `to`. Between two ranks they pair up in order, with equal lengths.
  // A view without pieces may be empty.
  Fp8Status (*all_to_all)(Fp8Group group,
                          Fp8Stream stream,
                          const struct Fp8View *from,
                          const struct Fp8Piece *sends,
                          uint64_t send_count,
                          const struct Fp8View *to,
                          const struct Fp8Piece *receives,
                          uint64_t receive_count);
} Fp8Collectives;

// A backend. Every function is present unless it says otherwise, and may be called from any thread; a stream serves one thread at a time.
//
// Nothing unwinds out of a function, and memory is freed by the side that allocated it.
typedef struct Fp8Backend {
  // The [`MAJOR`] version that it was built with.
  uint32_t major;
  // The [`MINOR`] version that it was built with.
  uint32_t minor;
  // The size of this table in bytes.
  uint64_t size;
  // What users call it, such as `cuda`.
  const char *name;
  // When the user names no backend, the highest that has a device is chosen. The CPU has 0.
  int64_t priority;
  // Why this thread's last call failed. The text lasts until its next call.
  const char *(*last_error)(void);
  // Counts the devices. A missing driver is `UNAVAILABLE`, with the remedy as the error.
  Fp8Status (*device_count)(uint32_t *count);
  // Opens a device.
  Fp8Status (*open)(uint32_t ordinal, const struct Fp8DeviceOptions *options, Fp8Device *device);
  // Closes a device whose buffers, streams, events and plans are gone.
  Fp8Status (*close)(Fp8Device device);
  // Fills `info` as far as its size, which the host has set, allows.
  Fp8Status (*info)(Fp8Device device, struct Fp8DeviceInfo *info);
  // Allocates at least one byte, at a multiple of 256.
  Fp8Status (*allocate)(Fp8Device device, uint64_t bytes, Fp8Buffer *buffer);
  // Frees a buffer that no queued work uses. `bytes` is what was asked for.
  Fp8Status (*free)(Fp8Device device, Fp8Buffer buffer, uint64_t bytes);
  // Queues a copy to the device. `from` may be reused as soon as this returns.
  Fp8Status (*upload)(Fp8Device device,
                      Fp8Stream stream,
                      Fp8Buffer to,
                      uint64_t offset,
                      const uint8_t *from,
                      uint64_t bytes);
  // Waits for the stream, and copies from the device.
  Fp8Status (*download)(Fp8Device device, Fp8Stream stream, Fp8Buffer from, uint64_t offset, uint8_t *to, uint64_t bytes);
  // Makes a stream.
  Fp8Status (*create_stream)(Fp8Device device, Fp8Stream *stream);
  // Destroys a stream once its work is done.
  Fp8Status (*destroy_stream)(Fp8Device device, Fp8Stream stream);
  // Waits until a stream's work is done.
  Fp8Status (*wait)(Fp8Device device, Fp8Stream stream);
  // Makes an event at the stream's present end.
  Fp8Status (*record_event)(Fp8Device device, Fp8Stream stream, Fp8Event *event);
  // Destroys an event.
  Fp8Status (*destroy_event)(Fp8Device device, Fp8Event event);
  // Holds a stream's later work back until the event has happened.
  Fp8Status (*follow_event)(Fp8Device device, Fp8Stream stream, Fp8Event event);
  // Waits for `end`, and gives the seconds since `start`.
  Fp8Status (*elapsed)(Fp8Device device, Fp8Event start, Fp8Event end, double *seconds);
  // Compiles and tunes an op, or answers `UNSUPPORTED`. The views' buffers are not touched, and may be null.
  Fp8Status (*prepare)(Fp8Device device, Fp8OpCode op, const void *arguments, Fp8Plan *plan, uint64_t *workspace_bytes);
  // Destroys a plan that no queued work uses.
  Fp8Status (*release)(Fp8Device device, Fp8Plan plan);
  // Queues a prepared op, and never allocates, compiles or waits.
  //
  // The arguments are those of `prepare`, but for buffers, and offsets that differ by multiples of 16. `workspace`
  // is null if the plan needs none. Otherwise it starts at a multiple of 256, and may hold anything.
  Fp8Status (*launch)(Fp8Device device,
                      Fp8Stream stream,
                      Fp8Plan plan,
                      Fp8OpCode op,
                      const void *arguments,
                      const struct Fp8View *workspace);
  // Null if its devices only work alone.
  const struct Fp8Collectives *collectives;
  // The minor version whose every op and field `prepare` either serves or refuses. The host asks for none of a later
  // one. Write a number, which a newer header does not raise. Zero stands for 2. Since version 1.3.
  uint64_t implements;
  // Makes a stream whose work goes ahead of other streams', for collectives. It and the two functions after it may be
  // null. Since version 1.3.
  Fp8Status (*create_urgent_stream)(Fp8Device device, Fp8Stream *stream);
  // Asks kernels that are launched from now on, and would keep every multiprocessor until they end, to leave so many
  // to collectives. It changes no result.
  Fp8Status (*leave_room)(Fp8Device device, uint32_t multiprocessors);
  // Queues work that stands for a collective. It fills `to` with `from` over and over, both packed vectors of bytes that
  // may be empty, and holds so many `multiprocessors` for at least so many `seconds`.
  Fp8Status (*simulate_transfer)(Fp8Device device,
                                 Fp8Stream stream,
                                 const struct Fp8View *from,
                                 const struct Fp8View *to,
                                 uint32_t multiprocessors,
                                 double seconds);
  // Allocates host memory that stays in place, so that the device can copy it while it computes. The buffer is its
  // address, a multiple of 256. It and the three functions after it may be null together. Since version 1.3.
  Fp8Status (*allocate_pinned)(Fp8Device device, uint64_t bytes, Fp8Buffer *buffer);
  // Frees pinned memory that no queued work uses. `bytes` is what was asked for.
  Fp8Status (*free_pinned)(Fp8Device device, Fp8Buffer buffer, uint64_t bytes);
  // Queues a copy from pinned memory to the device, and does not wait. `from` is read when the stream comes to it.
  Fp8Status (*upload_pinned)(Fp8Device device,
                             Fp8Stream stream,
                             Fp8Buffer to,
                             uint64_t offset,
                             const uint8_t *from,
                             uint64_t bytes);
  // Queues a copy from the device to pinned memory, and does not wait.
  Fp8Status (*download_pinned)(Fp8Device device,
                               Fp8Stream stream,
                               Fp8Buffer from,
                               uint64_t offset,
                               uint8_t *to,
                               uint64_t bytes);
} Fp8Backend;

// What SwiGLU makes of a gate and an up value.
typedef uint64_t Fp8Activation;
// `gate * sigmoid(gate) * up`.
#define FP8_ACTIVATION_SILU 0
// `gate * (1 + tanh(sqrt(2 / pi) * (gate + 0.044715 gate^3))) / 2 * up`, which is GeGLU.
#define FP8_ACTIVATION_GELU 1
// gpt-oss's `g * sigmoid(1.702 g) * (u + 1)`, where `g` is the gate but at most 7, and `u` is up within -7 and 7.
// A value beyond its limit has no gradient.
#define FP8_ACTIVATION_CLAMPED 2

// The outputs to which a producer writes its result, a matrix `[m, n]`. Each may be null, but not all of the first
// three. The quantized copies are made from the result rounded to BF16.
typedef struct Fp8Outputs {
  // The values, `[m, n]`.
  const Fp8View *plain;
  // A quantized copy, `[m, n]`.
  const Fp8View *rows;
  // A quantized copy of the transpose, `[n, m]`.
  const Fp8View *transposed;
  // One f32 that quantized tensors with one scale use in place of the result's own amax.
  const Fp8View *fixed_amax;
  // One f32 that is raised to the result's amax.
  const Fp8View *seen_amax;
} Fp8Outputs;

// The ops, each with its contract.
//
// Unless an op says otherwise:
// - *Float* means f32 or BF16. All activations of one op have the same float type, and arithmetic is f32.
// - The last axis of a view is packed, and the other axes have any strides.
// - A view that is written shares no element with another view of the op.
// - An index read from device memory that is out of range makes the results that depend on it NaN.
//
// # Groups
//
// Experts see their tokens as consecutive *groups* of the rows of one matrix, whose height is a multiple of
// [`GROUP_ALIGNMENT`](super::GROUP_ALIGNMENT). A `groups` view is i32, packed, `[groups, 2]`: each group's first row and
// its length. The first starts at 0, and each later one where the one before ends, rounded up to that alignment.
//
// The rows that this rounding adds are *padding*: they are zero in every input, and written as zero. The rows after the
// last group's padding are *spare*: they and their scales may hold anything, and are neither used nor written. In a
// transposed view, all this holds for columns. The zeros that pad a layout's lines of scales need not be written. A
// table that breaks these rules gives unspecified results, but nothing outside the op's views is touched.
//
// # Documents
//
// A `documents` view is i32, packed, `[documents + 1]`: the token at which each document starts, counted through the
// whole batch, and then the number of all tokens. It never falls, and the start of each sequence is in it. Documents
// may be empty, so that a few lengths serve every step. A broken table is as harmless as one of groups.

// Sets every element to one value.
typedef struct Fp8Fill {
  uint64_t size;
  // Float or i32, of any shape and strides.
  const Fp8View *out; // Written.
  // The value, rounded to the type of `out`.
  double value;
} Fp8Fill;
#define FP8_OP_FILL 1

// Copies elements, rounding to nearest even. The types are any two of f32, BF16 and F16, or both i32.
typedef struct Fp8Cast {
  uint64_t size;
  // Of any shape and strides.
  const Fp8View *from;
  // Of the same shape, with any strides.
  const Fp8View *to; // Written.
} Fp8Cast;
#define FP8_OP_CAST 2

// `out = a + b`, for floats of one shape, with any types and strides.
typedef struct Fp8Add {
  uint64_t size;
  // The first term.
  const Fp8View *a;
  // The second term.
  const Fp8View *b;
  // The sum. It may be the very view `a`.
  const Fp8View *out; // Written.
} Fp8Add;
#define FP8_OP_ADD 3

// Raises `amax` to the largest magnitude in `x`, rounded to BF16. Once it is not finite it stays so.
typedef struct Fp8Amax {
  uint64_t size;
  // A float matrix.
  const Fp8View *x;
  // One f32, not negative.
  const Fp8View *amax; // Written.
} Fp8Amax;
#define FP8_OP_AMAX 4

// Writes a matrix, or a stack of them, as quantized tensors. A scale block with a NaN or an infinity gets a NaN
// scale.
typedef struct Fp8Quantize {
  uint64_t size;
  // Float, `[m, n]` or `[matrices, m, n]`. It is rounded to BF16 as it is read.
  const Fp8View *x;
  // The quantized tensors. `plain` is absent.
  Fp8Outputs outputs;
  // The groups of the rows of a matrix.
  const Fp8View *groups; // Or null.
  // `x` is a quantized matrix, which is read as `dequantize` writes it in BF16. Since version 1.3.
  Fp8Flag requantize;
} Fp8Quantize;
#define FP8_OP_QUANTIZE 5

// Multiplies each decoded byte by its stored scale.
typedef struct Fp8Dequantize {
  uint64_t size;
  // Quantized.
  const Fp8View *x;
  // Float, of the same shape.
  const Fp8View *out; // Written.
} Fp8Dequantize;
#define FP8_OP_DEQUANTIZE 6

// `out = a b^T`, summed in f32.
//
// The operands are both quantized, or both of one float type. A float operand may be packed along either of its last
// two axes. Since version 1.3, a device with `f16_gemm` also takes all three in F16, without `addend` or `swiglu`.
//
// With `groups`, one of `b` and `out` is a stack with a matrix for each group. If it is `b`, the groups are rows of
// `a` and `out`, and each meets its own matrix. If it is `out`, they are stretches of `k`, and each sums into its own
// matrix; an empty group's sum is zero.
typedef struct Fp8Gemm {
  uint64_t size;
  // `[m, k]`.
  const Fp8View *a;
  // `[n, k]`.
  const Fp8View *b;
  // Float, `[m, n]`.
  const Fp8View *out; // Written.
  // Adds the GEMM to `out`. It may be rounded to the type of `out` first.
  Fp8Flag accumulate;
  // Allows sums in the tensor cores' own precision, which on Hopper is about 14 bits.
  Fp8Flag fast_accumulation;
  // Added to the GEMM; of the type and shape of `out`. Not together with `accumulate` or `groups`. A bias is one
  // whose rows have a stride of zero.
  const Fp8View *addend; // Or null.
  // Makes it a grouped GEMM.
  const Fp8View *groups; // Or null.
  // Goes on to `swiglu` of `out`, with the same groups of rows and that op's very bits. Not together with
  // `accumulate` or `addend`. It and the fields after it, which need it, are since version 1.1.
  Fp8Flag swiglu;
  // Those of `swiglu`.
  Fp8Outputs outputs;
  // That of `swiglu`: a quantized copy of `out`.
  const Fp8View *image; // Written, or null.
  // Nothing reads `out` afterwards, so it may be left with anything in it.
  Fp8Flag scratch;
  // That of `swiglu`. Since version 1.3.
  uint64_t activation;
  // The result, or each group's, is square and symmetric but for rounding. So an element below the diagonal may be
  // computed once, for its own place and for its mirror image. Since version 1.3.
  Fp8Flag symmetric;
  // Float, `[m, rank]`. The product `thin_a thin_b^T` is added to the GEMM, and may be rounded to the type of `out`
  // first. It and `thin_b` need each other, and `out` is no stack. Since version 1.3.
  const Fp8View *thin_a; // Or null.
  // Of the same type, `[n, rank]`, or a stack if `b` is one. It may be packed along either of its last two axes.
  const Fp8View *thin_b; // Or null.
  // With `symmetric`, so many times `a` is added to the GEMM, and may be rounded to the type of `out` first. Then `a`
  // has the type and shape of `out`, any groups have `n` rows each, and nothing else is added. Since version 1.3.
  double linear;
  // It is added on the diagonal of each result. It needs `linear`.
  double diagonal;
} Fp8Gemm;
#define FP8_OP_GEMM 7

// Adds the sum of the squares of `x` to `sum`, in an order that does not change from run to run.
typedef struct Fp8SumSquares {
  uint64_t size;
  // A float vector.
  const Fp8View *x;
  // One f32.
  const Fp8View *sum; // Written.
} Fp8SumSquares;
#define FP8_OP_SUM_SQUARES 8

// One step of PyTorch's AdamW on vectors of one float type. BF16 results are rounded stochastically.
//
// With `g = gradient * min(1, clip / (sqrt(sum_squares) + 1e-6))`, the moments become
// `m = beta1 m + (1 - beta1) g` and `v = beta2 v + (1 - beta2) g^2`, and then
// `w = w (1 - rate decay) - rate (m / correction1) / (sqrt(v / correction2) + epsilon)`.
// If `sum_squares` is not finite, nothing changes.
typedef struct Fp8Adamw {
  uint64_t size;
  // `w`.
  const Fp8View *weight; // Written.
  // The gradient, before clipping.
  const Fp8View *gradient;
  // `m`.
  const Fp8View *first_moment; // Written.
  // `v`.
  const Fp8View *second_moment; // Written.
  // Four f32 that change with the step: `rate`, `correction1 = 1 - beta1^t`, `correction2 = 1 - beta2^t`, and the
  // bits of the 32-bit seed for rounding.
  const Fp8View *step;
  // One f32: the sum of the squares of all gradients.
  const Fp8View *sum_squares;
  // The first moment's rate of decay.
  double beta1;
  // The second moment's rate of decay.
  double beta2;
  // Keeps the divisor above zero.
  double epsilon;
  // The weight decay.
  double decay;
  // The largest norm of the gradients; absent for no clipping.
  double clip;
  // The logical index of the first element. Rounding depends only on the seed and an element's logical index.
  uint64_t first_index;
} Fp8Adamw;
#define FP8_OP_ADAMW 9

// The loss `logsumexp(logits) - logits[target]` of each token, and optionally its gradient.
typedef struct Fp8CrossEntropy {
  uint64_t size;
  // Float, `[tokens, classes]`. Left as it is without `gradient_scale`.
  const Fp8View *logits; // Written.
  // i32, `[tokens]`. A negative target is ignored: its loss and gradient are zero.
  const Fp8View *targets;
  // f32, `[tokens]`.
  const Fp8View *losses; // Written.
  // One f32. If present, `logits` becomes `(softmax(logits) - onehot(target)) * gradient_scale`.
  const Fp8View *gradient_scale; // Or null.
  // Receive that gradient quantized, and `logits` may then be left with anything in it. `plain` is absent. Since
  // version 1.3.
  Fp8Outputs outputs;
} Fp8CrossEntropy;
#define FP8_OP_CROSS_ENTROPY 10

// `out[t] = table[tokens[t]]`.
typedef struct Fp8Embedding {
  uint64_t size;
  // i32, `[tokens]`.
  const Fp8View *tokens;
  // Of either float type, `[vocabulary, width]`.
  const Fp8View *table;
  // Float, `[tokens, width]`.
  const Fp8View *out; // Written.
} Fp8Embedding;
#define FP8_OP_EMBEDDING 11

// `grad_table[tokens[t]] += grad_out[t]`. A row's terms are summed in f32, in order, and rounded once. A token out
// of range adds nothing.
typedef struct Fp8EmbeddingBackward {
  uint64_t size;
  // i32, `[tokens]`.
  const Fp8View *tokens;
  // Float, `[tokens, width]`.
  const Fp8View *grad_out;
  // Of either float type, `[vocabulary, width]`.
  const Fp8View *grad_table; // Written.
} Fp8EmbeddingBackward;
#define FP8_OP_EMBEDDING_BACKWARD 12

// Produces `x * rstd * weight`, where `rstd = 1 / sqrt(mean(x^2) + epsilon)` in each row.
typedef struct Fp8RmsNorm {
  uint64_t size;
  // Float, `[tokens, width]`.
  const Fp8View *x;
  // Of either float type, `[width]`.
  const Fp8View *weight;
  // f32, `[tokens]`, for the backward pass.
  const Fp8View *rstd; // Written.
  // The result, `[tokens, width]`.
  Fp8Outputs outputs;
  // Keeps the divisor above zero.
  double epsilon;
  // `rstd` is as an earlier run on the same `x` and `epsilon` left it, so it may be read and not written.
  // Since version 1.2.
  Fp8Flag again;
} Fp8RmsNorm;
#define FP8_OP_RMS_NORM 13

// Produces the gradient of `x`: with `n = x * rstd` and `d = grad_out * weight`, it is
// `rstd * (d - n * mean(d * n)) + grad_residual`.
typedef struct Fp8RmsNormBackward {
  uint64_t size;
  // Float, `[tokens, width]`.
  const Fp8View *grad_out;
  // The forward pass's input.
  const Fp8View *x;
  // The forward pass's weight.
  const Fp8View *weight;
  // What the forward pass wrote.
  const Fp8View *rstd;
  // Of either float type, `[width]`. The sum of `grad_out * n` over the tokens is added to it.
  const Fp8View *grad_weight; // Written.
  // The result, `[tokens, width]`.
  Fp8Outputs outputs;
  // Float, `[tokens, width]`: the gradient that reaches `x` past the norm.
  const Fp8View *grad_residual; // Or null.
} Fp8RmsNormBackward;
#define FP8_OP_RMS_NORM_BACKWARD 14

// Rotates pairs in place: `(a, b)` becomes `(a cos - b sin, b cos + a sin)`. Element `i` pairs with `i + size / 2`.
typedef struct Fp8Rope {
  uint64_t size;
  // Float, `[tokens, heads, size]`.
  const Fp8View *x; // Written.
  // f32, packed, `[positions, size / 2, 2]`: the cosine and sine of each pair.
  const Fp8View *table;
  // i32, `[tokens]`. If absent, token `t` is at position `t % positions`.
  const Fp8View *positions; // Or null.
  // Rotates the other way, which is the backward pass.
  Fp8Flag inverse;
  // Pairs element `2 i` with `2 i + 1` instead.
  Fp8Flag interleaved;
} Fp8Rope;
#define FP8_OP_ROPE 15

// Causal attention, `softmax(q k^T * scale) v`. Query head `h` uses key and value head `h / (heads / kv_heads)`.
typedef struct Fp8Attention {
  uint64_t size;
  // Float, `[batch, queries, heads, size]`.
  const Fp8View *q;
  // `[batch, keys, kv_heads, size]`, less the columns that are in `k_tail`.
  const Fp8View *k;
  // `[batch, keys, kv_heads, value_size]`.
  const Fp8View *v;
  // `[batch, queries, heads, value_size]`.
  const Fp8View *out; // Written.
  // f32, packed, `[batch, heads, queries]`: the natural logarithm of each softmax's divisor.
  const Fp8View *log_sum_exp; // Written.
  // The factor on the scores; if absent, `1 / sqrt(size)`.
  double scale;
  // i32, packed, `[batch, queries]`: the last key that each query sees. Later keys may hold anything. If absent,
  // there are as many queries as keys, and query `i` sees keys up to `i`.
  const Fp8View *positions; // Or null.
  // A query sees only the keys of its own document. Not together with `positions`.
  const Fp8View *documents; // Or null.
  // A sliding window, of at most 2^30: a query sees only so many keys, up to its last. Since version 1.3.
  uint64_t window;
  // `[batch, keys, kv_heads, tail_size]`: the last columns of each key, where they lie apart from the others. Heads
  // that share them, as those of latent attention do, have a stride of 0. Since version 1.3.
  const Fp8View *k_tail; // Or null.
} Fp8Attention;
#define FP8_OP_ATTENTION 16

// The gradients of attention without `positions`. Each has the shape of what it belongs to.
typedef struct Fp8AttentionBackward {
  uint64_t size;
  // The forward pass's queries.
  const Fp8View *q;
  // The forward pass's keys.
  const Fp8View *k;
  // The forward pass's values.
  const Fp8View *v;
  // The forward pass's result.
  const Fp8View *out;
  // What the forward pass wrote.
  const Fp8View *log_sum_exp;
  // The gradient of `out`.
  const Fp8View *grad_out;
  // Overwritten.
  const Fp8View *grad_q; // Written.
  // Overwritten.
  const Fp8View *grad_k; // Written.
  // Overwritten.
  const Fp8View *grad_v; // Written.
  // As in the forward pass.
  double scale;
  // As in the forward pass.
  const Fp8View *documents; // Or null.
  // As in the forward pass. Since version 1.3.
  uint64_t window;
  // As in the forward pass. Since version 1.3.
  const Fp8View *k_tail; // Or null.
  // Given with `k_tail`, and overwritten. Each head has its own, even if they share the tail. Since version 1.3.
  const Fp8View *grad_k_tail; // Written, or null.
} Fp8AttentionBackward;
#define FP8_OP_ATTENTION_BACKWARD 17

// Produces `silu(gate) * up`, or what another `activation` makes of the two.
typedef struct Fp8Swiglu {
  uint64_t size;
  // Float or quantized, `[tokens, 2 * hidden]`: in each row the gate, then up. If it is quantized, a plain result
  // is of either float type.
  const Fp8View *gate_up;
  // The result, `[tokens, hidden]`.
  Fp8Outputs outputs;
  // The groups of the rows.
  const Fp8View *groups; // Or null.
  // Receives a float `gate_up` as `quantize` writes it by rows, for the backward pass.
  const Fp8View *image; // Written, or null.
  // If absent, SiLU. Since version 1.3.
  uint64_t activation;
} Fp8Swiglu;
#define FP8_OP_SWIGLU 18

// Produces the gradient of `gate_up`.
typedef struct Fp8SwigluBackward {
  uint64_t size;
  // Float, `[tokens, hidden]`.
  const Fp8View *grad_out;
  // The forward pass's input, which may be quantized.
  const Fp8View *gate_up;
  // The result, `[tokens, 2 * hidden]`.
  Fp8Outputs outputs;
  // The groups of the rows.
  const Fp8View *groups; // Or null.
  // Receives what `swiglu` of `gate_up` writes as its `transposed`, with that op's very bits. Since version 1.2.
  const Fp8View *forward; // Written, or null.
  // f32, packed, `[tokens, top_k]`, as in `dispatch`. Each row of the forward pass's result is taken to have been
  // multiplied by its assignment's weight, so that is a factor on the gradient and on `forward`, which may then
  // also be float, of the type and shape of `grad_out`. It needs `groups` and the two fields after it. Since
  // version 1.3.
  const Fp8View *weights; // Or null.
  // i32, `[rows]`: the assignment in each row, or -1. None is in two rows.
  const Fp8View *sources; // Or null.
  // Of the type and shape of `weights`. Overwritten with their gradient: the dot product of a row of `grad_out` with
  // that of the unweighted result, or zero for an assignment that has no row.
  const Fp8View *grad_weights; // Written, or null.
  // As in the forward pass. Since version 1.3.
  uint64_t activation;
} Fp8SwigluBackward;
#define FP8_OP_SWIGLU_BACKWARD 19

// Picks each token's experts. With `p = sigmoid(logits)`, they are those of the highest `p + bias`, best first, and of
// equals the lowest. Their weights are `p`.
//
// A token with a logit that is NaN gets NaN weights, and some distinct experts.
typedef struct Fp8Route {
  uint64_t size;
  // f32, `[tokens, experts]`.
  const Fp8View *logits;
  // i32, packed, `[tokens, top_k]`: the top-k indices. Each is an *assignment* of its token to an expert.
  const Fp8View *picks; // Written.
  // f32, packed, `[tokens, top_k]`.
  const Fp8View *weights; // Written.
  // f32, `[experts]`.
  const Fp8View *bias; // Or null.
  // `p` is the softmax of the logits instead.
  Fp8Flag softmax;
  // Divides the weights by their sum plus 1e-20.
  Fp8Flag normalize;
  // Then multiplies them; if absent, by 1.
  double scale;
  // Splits the experts into this many equal runs of two or more, each scored by its two highest `p + bias` summed.
  uint64_t clusters;
  // Only experts in this many of the best runs are picked. Of equal runs the lowest is better.
  uint64_t kept_clusters;
} Fp8Route;
#define FP8_OP_ROUTE 20

// The gradient of the logits, through the weights and through an optional loss that evens out the load.
typedef struct Fp8RouteBackward {
  uint64_t size;
  // The forward pass's input.
  const Fp8View *logits;
  // What the forward pass wrote.
  const Fp8View *picks;
  // f32, packed, `[tokens, top_k]`.
  const Fp8View *grad_weights;
  // Of either float type, `[tokens, experts]`. Overwritten.
  const Fp8View *grad_logits; // Written.
  // As in the forward pass.
  Fp8Flag softmax;
  // As in the forward pass.
  Fp8Flag normalize;
  // As in the forward pass.
  double scale;
  // The groups that the assignments made. Needed with `balance`.
  const Fp8View *groups; // Or null.
  // The factor on the loss `sum(f * P)` over the experts, where `f = length * experts / (tokens * top_k)` is held
  // fixed, and `P` is the mean of `p / sum(p)` over the tokens.
  double balance;
} Fp8RouteBackward;
#define FP8_OP_ROUTE_BACKWARD 21

// Gives each assignment a row in its expert's group, in the order of the assignments. An assignment that is no
// expert gets row -1.
typedef struct Fp8Assign {
  uint64_t size;
  // i32, packed, `[tokens, top_k]`.
  const Fp8View *picks;
  // `[experts, 2]`.
  const Fp8View *groups; // Written.
  // i32, packed, `[tokens, top_k]`: the row of each assignment.
  const Fp8View *slots; // Written.
  // i32, `[rows]`: the assignment in each row as `token * top_k + k`, or -1 in padding and spare rows. There are
  // at least [`group_capacity`](super::group_capacity) rows.
  const Fp8View *sources; // Written.
  // i32, `[experts]`: the group of each expert, or -1 for none, if experts have no groups of their own. Of a token's
  // assignments to one group, only the first gets a row. Since version 1.3.
  const Fp8View *destinations; // Or null.
} Fp8Assign;
#define FP8_OP_ASSIGN 22

// Produces each row's token, `x[sources[row] / top_k]`, or zero where the source is negative.
//
// With `weights` it is also the gradient of `combine`'s rows.
typedef struct Fp8Dispatch {
  uint64_t size;
  // Float, `[tokens, width]`.
  const Fp8View *x;
  // i32, `[rows]`.
  const Fp8View *sources;
  // The groups of the rows.
  const Fp8View *groups;
  // The result, `[rows, width]`.
  Fp8Outputs outputs;
  // The assignments of each token. Not zero.
  uint64_t top_k;
  // f32, packed, `[tokens, top_k]`: a factor on each assignment's row.
  const Fp8View *weights; // Or null.
  // As in `quantize`. A plain result is of either float type. Since version 1.3.
  Fp8Flag requantize;
} Fp8Dispatch;
#define FP8_OP_DISPATCH 23

// `out[t] = addend[t] + sum(weights[t, k] * rows[slots[t, k]])`, summed in f32 in the order of `k`.
//
// Without `weights` it is also the gradient of `dispatch`'s input.
typedef struct Fp8Combine {
  uint64_t size;
  // Float, `[rows, width]`.
  const Fp8View *rows;
  // i32, packed, `[tokens, top_k]`.
  const Fp8View *slots;
  // `[tokens, width]`.
  const Fp8View *out; // Written.
  // f32, packed, `[tokens, top_k]`; if absent, ones.
  const Fp8View *weights; // Or null.
  // `[tokens, width]`.
  const Fp8View *addend; // Or null.
  // A negative slot adds nothing, and a token that has only those is left as it is. Since version 1.3.
  Fp8Flag partial;
} Fp8Combine;
#define FP8_OP_COMBINE 24

// The gradient of `combine`'s weights: `grad_out[t] . rows[slots[t, k]]`.
typedef struct Fp8CombineBackward {
  uint64_t size;
  // Float, `[tokens, width]`.
  const Fp8View *grad_out;
  // The forward pass's rows.
  const Fp8View *rows;
  // The forward pass's slots.
  const Fp8View *slots;
  // f32, packed, `[tokens, top_k]`. Overwritten.
  const Fp8View *grad_weights; // Written.
} Fp8CombineBackward;
#define FP8_OP_COMBINE_BACKWARD 25

// Measures what quantizing has done to `x`, which is rounded to BF16 as it is read. `q` is what the quantized
// tensor's byte for a value stands for.
typedef struct Fp8Inspect {
  uint64_t size;
  // Float, `[m, n]` or `[matrices, m, n]`.
  const Fp8View *x;
  // One f32, not negative, which is raised to the largest magnitude. Once it is not finite it stays so.
  const Fp8View *amax; // Written.
  // Five f32, to which it adds in an order that does not change from run to run: the number of values that are
  // not zero; of those that are saturated, whose byte is the format's largest or its negative while
  // `|x| > |q| (1 + 2^-7)`; of those that are flushed, where `q` is zero and `x` is not; the sum of `x^2`; and
  // that of `(x - q)^2`. They are unspecified if `x` is not finite, and unchanged without a quantized tensor.
  const Fp8View *sums; // Written.
  // Quantized, of the shape of `x`.
  const Fp8View *image; // Or null.
  // The quantized tensor has the last two axes swapped.
  Fp8Flag transposed;
  // The groups of the rows of a matrix `x`.
  const Fp8View *groups; // Or null.
} Fp8Inspect;
#define FP8_OP_INSPECT 26

// QK-norm and RoPE: `rms_norm` of each head, whose result may be rounded to the type of `x`, and then `rope`. Since
// version 1.3.
typedef struct Fp8NormRope {
  uint64_t size;
  // Float, `[tokens, heads, size]`: the heads of the queries, and then those of the keys.
  const Fp8View *x;
  // Of either float type, packed, `[2, size]`: the norm's weight for the queries, and that for the keys.
  const Fp8View *weight;
  // As in `rope`, or with fewer pairs. Then only the first values of each head are rotated, as if they were all.
  const Fp8View *table;
  // Of the type and shape of `x`.
  const Fp8View *out; // Written.
  // How many of the heads are queries: at least one, and not all.
  uint64_t query_heads;
  // As in `rms_norm`.
  double epsilon;
  // As in `rope`.
  const Fp8View *positions; // Or null.
} Fp8NormRope;
#define FP8_OP_NORM_ROPE 27

// Produces the gradient of a packed projection of queries, keys and values, through `rope` or `norm_rope`. The
// inverse rotation's result may be rounded to the type of `grad_out`. Since version 1.3.
typedef struct Fp8RopeBackward {
  uint64_t size;
  // Float, `[tokens, heads, size]`.
  const Fp8View *grad_out;
  // The forward pass's table.
  const Fp8View *table;
  // The result, `[tokens, heads * size]`.
  Fp8Outputs outputs;
  // How many of the first heads were rotated. Not zero. The gradient of the others passes as it is.
  uint64_t rotated_heads;
  // As in the forward pass.
  const Fp8View *positions; // Or null.
  // The input of `norm_rope`, `[tokens, rotated_heads, size]`, if that was the forward pass. It and the four
  // fields after it need each other.
  const Fp8View *x; // Or null.
  // As in `norm_rope`.
  const Fp8View *weight; // Or null.
  // Of either float type, packed, `[2, size]`. The gradient of `weight` is added to it.
  const Fp8View *grad_weight; // Written, or null.
  // As in `norm_rope`.
  uint64_t query_heads;
  // As in `norm_rope`.
  double epsilon;
  // Of either float type, packed, `[heads * size]`. The sum of the result's rows is added to it.
  const Fp8View *grad_bias; // Written, or null.
} Fp8RopeBackward;
#define FP8_OP_ROPE_BACKWARD 28

// `out[row] = x[sources[row] / top_k]`, bit for bit. A row whose source is out of range, as -1 is, is left as it is.
// Since version 1.3.
typedef struct Fp8Gather {
  uint64_t size;
  // Of any type that is not quantized, `[tokens, width]`.
  const Fp8View *x;
  // i32, `[rows]`.
  const Fp8View *sources;
  // Of the type of `x`, `[rows, width]`.
  const Fp8View *out; // Written.
  // The assignments of each token. Not zero.
  uint64_t top_k;
} Fp8Gather;
#define FP8_OP_GATHER 29

// Changes the results of `attention` to those of a softmax with one more score, whose value is zero. With
// `total = ln(exp(log_sum_exp) + exp(sink))`, `out` is multiplied by `exp(log_sum_exp - total)`, and `log_sum_exp`
// becomes `total`. Given those two, `attention_backward` needs no sinks. Since version 1.3.
typedef struct Fp8Sinks {
  uint64_t size;
  // Of either float type, `[heads]`.
  const Fp8View *sinks;
  // As in `attention`.
  const Fp8View *out; // Written.
  // As in `attention`.
  const Fp8View *log_sum_exp; // Written.
} Fp8Sinks;
#define FP8_OP_SINKS 30

// The gradient of each sink: the sum of `-exp(sink - log_sum_exp) * (grad_out . out)` over its head's queries. Since
// version 1.3.
typedef struct Fp8SinksBackward {
  uint64_t size;
  // The forward pass's sinks.
  const Fp8View *sinks;
  // As the forward pass left it.
  const Fp8View *out;
  // As the forward pass left it.
  const Fp8View *log_sum_exp;
  // The gradient of `out`.
  const Fp8View *grad_out;
  // Of either float type, `[heads]`. The gradient is added to it.
  const Fp8View *grad_sinks; // Written.
} Fp8SinksBackward;
#define FP8_OP_SINKS_BACKWARD 31

// `out = factor * x`, for views of one shape, in f32, BF16 or F16, with any strides. Since version 1.3.
typedef struct Fp8Multiply {
  uint64_t size;
  // The values.
  const Fp8View *x;
  // The products.
  const Fp8View *out; // Written.
  // It is rounded to f32.
  double factor;
  // Added where the last two indices are equal.
  double diagonal;
} Fp8Multiply;
#define FP8_OP_MULTIPLY 32

// Nesterov's momentum, which Muon starts with, on vectors of one float type. Since version 1.3.
//
// With `g` clipped as in `adamw`, the momentum becomes `m = beta m + (1 - beta) g`, rounded as the first moment is
// there. The gradient then becomes `beta m + (1 - beta) g`. If `sum_squares` is not finite, nothing changes.
typedef struct Fp8Nesterov {
  uint64_t size;
  // Before clipping.
  const Fp8View *gradient; // Written.
  // `m`.
  const Fp8View *momentum; // Written.
  // As in `adamw`. Only the seed is used.
  const Fp8View *step;
  // As in `adamw`.
  const Fp8View *sum_squares;
  // The momentum's rate of decay.
  double beta;
  // As in `adamw`.
  double clip;
  // As in `adamw`.
  uint64_t first_index;
} Fp8Nesterov;
#define FP8_OP_NESTEROV 33

// `w = w (1 - rate decay) - rate direction`, on vectors of one float type, rounded as the weight is in `adamw`. If
// `sum_squares` is not finite, nothing changes. Since version 1.3.
typedef struct Fp8Sgd {
  uint64_t size;
  // `w`.
  const Fp8View *weight; // Written.
  // What stands for the gradient.
  const Fp8View *direction;
  // As in `adamw`. The corrections are not used.
  const Fp8View *step;
  // As in `adamw`.
  const Fp8View *sum_squares;
  // The weight decay.
  double decay;
  // As in `adamw`.
  uint64_t first_index;
} Fp8Sgd;
#define FP8_OP_SGD 34

// `out = x * factor / max(sqrt(sum(x^2)), epsilon)` in each row, summed in an order that does not change from run to
// run. A row may be a whole matrix. Since version 1.3.
typedef struct Fp8Normalize {
  uint64_t size;
  // Float, `[rows, width]`.
  const Fp8View *x;
  // Float or F16, of the same shape.
  const Fp8View *out; // Written.
  // The norm that the rows get.
  double factor;
  // Keeps the divisor above zero.
  double epsilon;
} Fp8Normalize;
#define FP8_OP_NORMALIZE 35

// Raises each head's maximum to `factor` times its largest `log_sum_exp`. A NaN is passed over. Since version 1.3.
typedef struct Fp8HeadMaxima {
  uint64_t size;
  // As `attention` wrote it.
  const Fp8View *log_sum_exp;
  // f32, `[heads]`.
  const Fp8View *maxima; // Written.
  // Above zero.
  double factor;
} Fp8HeadMaxima;
#define FP8_OP_HEAD_MAXIMA 36

// The gradients of both factors of a GEMM's thin term, from one pass over that of its result. Since version 1.3.
typedef struct Fp8ThinBackward {
  uint64_t size;
  // Float, `[m, n]`.
  const Fp8View *grad_out;
  // `[m, rank]`.
  const Fp8View *a;
  // `[n, rank]`.
  const Fp8View *b;
  // Overwritten with `grad_out b`.
  const Fp8View *grad_a; // Written.
  // Of either float type. `grad_out^T a` is added to it.
  const Fp8View *grad_b; // Written.
} Fp8ThinBackward;
#define FP8_OP_THIN_BACKWARD 37

// What a plugin exports.
const Fp8Backend *fp8_backend(void);

#ifdef __cplusplus
}
#endif

#endif
