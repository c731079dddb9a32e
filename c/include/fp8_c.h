// The kernels of fp8, on your own memory and stream. Link with -lfp8_c; fp8.h has the views and the ops.
//
// A function that fails gives a status other than FP8_STATUS_OK, and nothing unwinds out of one. Any thread may call.
// On a GPU, a call leaves the host's device as the thread's current one.

#ifndef FP8_C_H
#define FP8_C_H

#include "fp8.h"

#ifdef __cplusplus
extern "C" {
#endif

// An open device with one stream.
typedef struct Fp8Host Fp8Host;

// Why this thread's last call failed. The text lasts until its next call.
const char *fp8_last_error(void);

// Opens a device of `backend`: "cpu", "cuda", "rocm", or the name or path of a plugin whose buffers are addresses.
//
// `options` may be null. `stream` points to the vendor's handle, such as a `cudaStream_t`, which must outlive the host.
// If it is null, the host makes a stream of its own. It must not be captured in a graph, since workspaces are reused.
Fp8Status fp8_open(const char *backend, uint32_t ordinal, const Fp8DeviceOptions *options, const Fp8Stream *stream,
                   Fp8Host **host);

// Waits for the stream, and frees the host, which may be null.
void fp8_close(Fp8Host *host);

// Fills `info` as far as its size, which the caller has set, allows.
Fp8Status fp8_info(const Fp8Host *host, Fp8DeviceInfo *info);

// Completes a view of which the caller has set `size`, `dtype`, `rank`, `shape` and, if it is quantized,
// `scales.scaling`: it gets packed strides, and the order of scales that the device wants. Gives the bytes that its
// elements and its scales need. The caller then sets `buffer` and `scales.buffer` to addresses on the device, which
// for a quantized view are multiples of 16.
Fp8Status fp8_lay_out(const Fp8Host *host, Fp8View *view, uint64_t *bytes, uint64_t *scale_bytes);

// Queues an op, such as FP8_OP_GEMM with an `Fp8Gemm`. The first of each shape may compile and time kernels.
//
// The structs may be reused at once. The memory that they name must last until the work is done, and what is written
// must not overlap the rest. Workspaces are the host's own.
Fp8Status fp8_run(const Fp8Host *host, Fp8OpCode op, const void *arguments);

// Waits until the stream's work is done.
Fp8Status fp8_wait(const Fp8Host *host);

#ifdef __cplusplus
}
#endif

#endif
