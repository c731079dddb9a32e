//! The ops, each with its contract.
//!
//! Unless an op says otherwise:
//! - *Float* means f32 or BF16. All activations of one op have the same float type, and arithmetic is f32.
//! - The last axis of a view is packed, and the other axes have any strides.
//! - A view that is written shares no element with another view of the op.
//! - An index read from device memory that is out of range makes the results that depend on it NaN.
//!
//! # Groups
//!
//! Experts see their tokens as consecutive *groups* of the rows of one matrix, whose height is a multiple of
//! [`GROUP_ALIGNMENT`](super::GROUP_ALIGNMENT). A `groups` view is i32, packed, `[groups, 2]`: each group's first row and
//! its length. The first starts at 0, and each later one where the one before ends, rounded up to that alignment.
//!
//! The rows that this rounding adds are *padding*: they are zero in every input, and written as zero. The rows after the
//! last group's padding are *spare*: they and their scales may hold anything, and are neither used nor written. In a
//! transposed view, all this holds for columns. The zeros that pad a layout's lines of scales need not be written. A
//! table that breaks these rules gives unspecified results, but nothing outside the op's views is touched.
//!
//! # Documents
//!
//! A `documents` view is i32, packed, `[documents + 1]`: the token at which each document starts, counted through the
//! whole batch, and then the number of all tokens. It never falls, and the start of each sequence is in it. Documents
//! may be empty, so that a few lengths serve every step. A broken table is as harmless as one of groups.

use super::Activation;
use super::declare::{Flag, Outputs, declare_ops};

declare_ops! {
    /// Sets every element to one value.
    Fill = 1, "fill" (
        /// Float or i32, of any shape and strides.
        out: Write,
    ) {
        /// The value, rounded to the type of `out`.
        value: f64,
    }

    /// Copies elements, rounding to nearest even. The types are any two of f32, BF16 and F16, or both i32.
    Cast = 2, "cast" (
        /// Of any shape and strides.
        from: Read,
        /// Of the same shape, with any strides.
        to: Write,
    ) {}

    /// `out = a + b`, for floats of one shape, with any types and strides.
    Add = 3, "add" (
        /// The first term.
        a: Read,
        /// The second term.
        b: Read,
        /// The sum. It may be the very view `a`.
        out: Write,
    ) {}

    /// Raises `amax` to the largest magnitude in `x`, rounded to BF16. Once it is not finite it stays so.
    Amax = 4, "amax" (
        /// A float matrix.
        x: Read,
        /// One f32, not negative.
        amax: Write,
    ) {}

    /// Writes a matrix, or a stack of them, as quantized tensors. A scale block with a NaN or an infinity gets a NaN
    /// scale.
    Quantize = 5, "quantize" (
        /// Float, `[m, n]` or `[matrices, m, n]`. It is rounded to BF16 as it is read.
        x: Read,
    ) {
        /// The quantized tensors. `plain` is absent.
        outputs: Outputs<V>,
        /// The groups of the rows of a matrix.
        groups: Option<V>,
        /// `x` is a quantized matrix, which is read as `dequantize` writes it in BF16. Since version 1.3.
        #[since(3)]
        requantize: Flag,
    }

    /// Multiplies each decoded byte by its stored scale.
    Dequantize = 6, "dequantize" (
        /// Quantized.
        x: Read,
        /// Float, of the same shape.
        out: Write,
    ) {}

    /// `out = a b^T`, summed in f32.
    ///
    /// The operands are both quantized, or both of one float type. A float operand may be packed along either of its last
    /// two axes. Since version 1.3, a device with `f16_gemm` also takes all three in F16, without `addend` or `swiglu`.
    ///
    /// With `groups`, one of `b` and `out` is a stack with a matrix for each group. If it is `b`, the groups are rows of
    /// `a` and `out`, and each meets its own matrix. If it is `out`, they are stretches of `k`, and each sums into its own
    /// matrix; an empty group's sum is zero.
    Gemm = 7, "gemm" (
        /// `[m, k]`.
        a: Read,
        /// `[n, k]`.
        b: Read,
        /// Float, `[m, n]`.
        out: Write,
    ) {
        /// Adds the GEMM to `out`. It may be rounded to the type of `out` first.
        accumulate: Flag,
        /// Allows sums in the tensor cores' own precision, which on Hopper is about 14 bits.
        fast_accumulation: Flag,
        /// Added to the GEMM; of the type and shape of `out`. Not together with `accumulate` or `groups`. A bias is one
        /// whose rows have a stride of zero.
        addend: Option<V>,
        /// Makes it a grouped GEMM.
        groups: Option<V>,
        /// Goes on to `swiglu` of `out`, with the same groups of rows and that op's very bits. Not together with
        /// `accumulate` or `addend`. It and the fields after it, which need it, are since version 1.1.
        #[since(1)]
        swiglu: Flag,
        /// Those of `swiglu`.
        outputs: Outputs<V>,
        /// That of `swiglu`: a quantized copy of `out`.
        image: Option<V> as Write,
        /// Nothing reads `out` afterwards, so it may be left with anything in it.
        scratch: Flag,
        /// That of `swiglu`. Since version 1.3.
        #[since(3)]
        activation: Activation,
        /// The result, or each group's, is square and symmetric but for rounding. So an element below the diagonal may be
        /// computed once, for its own place and for its mirror image. Since version 1.3.
        #[since(3)]
        symmetric: Flag,
        /// Float, `[m, rank]`. The product `thin_a thin_b^T` is added to the GEMM, and may be rounded to the type of `out`
        /// first. It and `thin_b` need each other, and `out` is no stack. Since version 1.3.
        #[since(3)]
        thin_a: Option<V>,
        /// Of the same type, `[n, rank]`, or a stack if `b` is one. It may be packed along either of its last two axes.
        #[since(3)]
        thin_b: Option<V>,
        /// With `symmetric`, so many times `a` is added to the GEMM, and may be rounded to the type of `out` first. Then `a`
        /// has the type and shape of `out`, any groups have `n` rows each, and nothing else is added. Since version 1.3.
        #[since(3)]
        linear: f64,
        /// It is added on the diagonal of each result. It needs `linear`.
        #[since(3)]
        diagonal: f64,
    }

    /// Adds the sum of the squares of `x` to `sum`, in an order that does not change from run to run.
    SumSquares = 8, "sum_squares" (
        /// A float vector.
        x: Read,
        /// One f32.
        sum: Write,
    ) {}

    /// One step of PyTorch's AdamW on vectors of one float type. BF16 results are rounded stochastically.
    ///
    /// With `g = gradient * min(1, clip / (sqrt(sum_squares) + 1e-6))`, the moments become
    /// `m = beta1 m + (1 - beta1) g` and `v = beta2 v + (1 - beta2) g^2`, and then
    /// `w = w (1 - rate decay) - rate (m / correction1) / (sqrt(v / correction2) + epsilon)`.
    /// If `sum_squares` is not finite, nothing changes.
    AdamW = 9, "adamw" (
        /// `w`.
        weight: Write,
        /// The gradient, before clipping.
        gradient: Read,
        /// `m`.
        first_moment: Write,
        /// `v`.
        second_moment: Write,
        /// Four f32 that change with the step: `rate`, `correction1 = 1 - beta1^t`, `correction2 = 1 - beta2^t`, and the
        /// bits of the 32-bit seed for rounding.
        step: Read,
        /// One f32: the sum of the squares of all gradients.
        sum_squares: Read,
    ) {
        /// The first moment's rate of decay.
        beta1: f64,
        /// The second moment's rate of decay.
        beta2: f64,
        /// Keeps the divisor above zero.
        epsilon: f64,
        /// The weight decay.
        decay: f64,
        /// The largest norm of the gradients; absent for no clipping.
        clip: f64,
        /// The logical index of the first element. Rounding depends only on the seed and an element's logical index.
        first_index: u64,
    }

    /// The loss `logsumexp(logits) - logits[target]` of each token, and optionally its gradient.
    CrossEntropy = 10, "cross_entropy" (
        /// Float, `[tokens, classes]`. Left as it is without `gradient_scale`.
        logits: Write,
        /// i32, `[tokens]`. A negative target is ignored: its loss and gradient are zero.
        targets: Read,
        /// f32, `[tokens]`.
        losses: Write,
    ) {
        /// One f32. If present, `logits` becomes `(softmax(logits) - onehot(target)) * gradient_scale`.
        gradient_scale: Option<V>,
        /// Receive that gradient quantized, and `logits` may then be left with anything in it. `plain` is absent. Since
        /// version 1.3.
        #[since(3)]
        outputs: Outputs<V>,
    }

    /// `out[t] = table[tokens[t]]`.
    Embedding = 11, "embedding" (
        /// i32, `[tokens]`.
        tokens: Read,
        /// Of either float type, `[vocabulary, width]`.
        table: Read,
        /// Float, `[tokens, width]`.
        out: Write,
    ) {}

    /// `grad_table[tokens[t]] += grad_out[t]`. A row's terms are summed in f32, in order, and rounded once. A token out
    /// of range adds nothing.
    EmbeddingBackward = 12, "embedding_backward" (
        /// i32, `[tokens]`.
        tokens: Read,
        /// Float, `[tokens, width]`.
        grad_out: Read,
        /// Of either float type, `[vocabulary, width]`.
        grad_table: Write,
    ) {}

    /// Produces `x * rstd * weight`, where `rstd = 1 / sqrt(mean(x^2) + epsilon)` in each row.
    RmsNorm = 13, "rms_norm" (
        /// Float, `[tokens, width]`.
        x: Read,
        /// Of either float type, `[width]`.
        weight: Read,
        /// f32, `[tokens]`, for the backward pass.
        rstd: Write,
    ) {
        /// The result, `[tokens, width]`.
        outputs: Outputs<V>,
        /// Keeps the divisor above zero.
        epsilon: f64,
        /// `rstd` is as an earlier run on the same `x` and `epsilon` left it, so it may be read and not written.
        /// Since version 1.2.
        #[since(2)]
        again: Flag,
    }

    /// Produces the gradient of `x`: with `n = x * rstd` and `d = grad_out * weight`, it is
    /// `rstd * (d - n * mean(d * n)) + grad_residual`.
    RmsNormBackward = 14, "rms_norm_backward" (
        /// Float, `[tokens, width]`.
        grad_out: Read,
        /// The forward pass's input.
        x: Read,
        /// The forward pass's weight.
        weight: Read,
        /// What the forward pass wrote.
        rstd: Read,
        /// Of either float type, `[width]`. The sum of `grad_out * n` over the tokens is added to it.
        grad_weight: Write,
    ) {
        /// The result, `[tokens, width]`.
        outputs: Outputs<V>,
        /// Float, `[tokens, width]`: the gradient that reaches `x` past the norm.
        grad_residual: Option<V>,
    }

    /// Rotates pairs in place: `(a, b)` becomes `(a cos - b sin, b cos + a sin)`. Element `i` pairs with `i + size / 2`.
    Rope = 15, "rope" (
        /// Float, `[tokens, heads, size]`.
        x: Write,
        /// f32, packed, `[positions, size / 2, 2]`: the cosine and sine of each pair.
        table: Read,
    ) {
        /// i32, `[tokens]`. If absent, token `t` is at position `t % positions`.
        positions: Option<V>,
        /// Rotates the other way, which is the backward pass.
        inverse: Flag,
        /// Pairs element `2 i` with `2 i + 1` instead.
        interleaved: Flag,
    }

    /// Causal attention, `softmax(q k^T * scale) v`. Query head `h` uses key and value head `h / (heads / kv_heads)`.
    Attention = 16, "attention" (
        /// Float, `[batch, queries, heads, size]`.
        q: Read,
        /// `[batch, keys, kv_heads, size]`, less the columns that are in `k_tail`.
        k: Read,
        /// `[batch, keys, kv_heads, value_size]`.
        v: Read,
        /// `[batch, queries, heads, value_size]`.
        out: Write,
        /// f32, packed, `[batch, heads, queries]`: the natural logarithm of each softmax's divisor.
        log_sum_exp: Write,
    ) {
        /// The factor on the scores; if absent, `1 / sqrt(size)`.
        scale: f64,
        /// i32, packed, `[batch, queries]`: the last key that each query sees. Later keys may hold anything. If absent,
        /// there are as many queries as keys, and query `i` sees keys up to `i`.
        positions: Option<V>,
        /// A query sees only the keys of its own document. Not together with `positions`.
        documents: Option<V>,
        /// A sliding window, of at most 2^30: a query sees only so many keys, up to its last. Since version 1.3.
        #[since(3)]
        window: u64,
        /// `[batch, keys, kv_heads, tail_size]`: the last columns of each key, where they lie apart from the others. Heads
        /// that share them, as those of latent attention do, have a stride of 0. Since version 1.3.
        #[since(3)]
        k_tail: Option<V>,
    }

    /// The gradients of attention without `positions`. Each has the shape of what it belongs to.
    AttentionBackward = 17, "attention_backward" (
        /// The forward pass's queries.
        q: Read,
        /// The forward pass's keys.
        k: Read,
        /// The forward pass's values.
        v: Read,
        /// The forward pass's result.
        out: Read,
        /// What the forward pass wrote.
        log_sum_exp: Read,
        /// The gradient of `out`.
        grad_out: Read,
        /// Overwritten.
        grad_q: Write,
        /// Overwritten.
        grad_k: Write,
        /// Overwritten.
        grad_v: Write,
    ) {
        /// As in the forward pass.
        scale: f64,
        /// As in the forward pass.
        documents: Option<V>,
        /// As in the forward pass. Since version 1.3.
        #[since(3)]
        window: u64,
        /// As in the forward pass. Since version 1.3.
        #[since(3)]
        k_tail: Option<V>,
        /// Given with `k_tail`, and overwritten. Each head has its own, even if they share the tail. Since version 1.3.
        #[since(3)]
        grad_k_tail: Option<V> as Write,
    }

    /// Produces `silu(gate) * up`, or what another `activation` makes of the two.
    SwiGlu = 18, "swiglu" (
        /// Float or quantized, `[tokens, 2 * hidden]`: in each row the gate, then up. If it is quantized, a plain result
        /// is of either float type.
        gate_up: Read,
    ) {
        /// The result, `[tokens, hidden]`.
        outputs: Outputs<V>,
        /// The groups of the rows.
        groups: Option<V>,
        /// Receives a float `gate_up` as `quantize` writes it by rows, for the backward pass.
        image: Option<V> as Write,
        /// If absent, SiLU. Since version 1.3.
        #[since(3)]
        activation: Activation,
    }

    /// Produces the gradient of `gate_up`.
    SwiGluBackward = 19, "swiglu_backward" (
        /// Float, `[tokens, hidden]`.
        grad_out: Read,
        /// The forward pass's input, which may be quantized.
        gate_up: Read,
    ) {
        /// The result, `[tokens, 2 * hidden]`.
        outputs: Outputs<V>,
        /// The groups of the rows.
        groups: Option<V>,
        /// Receives what `swiglu` of `gate_up` writes as its `transposed`, with that op's very bits. Since version 1.2.
        #[since(2)]
        forward: Option<V> as Write,
        /// f32, packed, `[tokens, top_k]`, as in `dispatch`. Each row of the forward pass's result is taken to have been
        /// multiplied by its assignment's weight, so that is a factor on the gradient and on `forward`, which may then
        /// also be float, of the type and shape of `grad_out`. It needs `groups` and the two fields after it. Since
        /// version 1.3.
        #[since(3)]
        weights: Option<V>,
        /// i32, `[rows]`: the assignment in each row, or -1. None is in two rows.
        #[since(3)]
        sources: Option<V>,
        /// Of the type and shape of `weights`. Overwritten with their gradient: the dot product of a row of `grad_out` with
        /// that of the unweighted result, or zero for an assignment that has no row.
        #[since(3)]
        grad_weights: Option<V> as Write,
        /// As in the forward pass. Since version 1.3.
        #[since(3)]
        activation: Activation,
    }

    /// Picks each token's experts. With `p = sigmoid(logits)`, they are those of the highest `p + bias`, best first, and of
    /// equals the lowest. Their weights are `p`.
    ///
    /// A token with a logit that is NaN gets NaN weights, and some distinct experts.
    Route = 20, "route" (
        /// f32, `[tokens, experts]`.
        logits: Read,
        /// i32, packed, `[tokens, top_k]`: the top-k indices. Each is an *assignment* of its token to an expert.
        picks: Write,
        /// f32, packed, `[tokens, top_k]`.
        weights: Write,
    ) {
        /// f32, `[experts]`.
        bias: Option<V>,
        /// `p` is the softmax of the logits instead.
        softmax: Flag,
        /// Divides the weights by their sum plus 1e-20.
        normalize: Flag,
        /// Then multiplies them; if absent, by 1.
        scale: f64,
        /// Splits the experts into this many equal runs of two or more, each scored by its two highest `p + bias` summed.
        clusters: u64,
        /// Only experts in this many of the best runs are picked. Of equal runs the lowest is better.
        kept_clusters: u64,
    }

    /// The gradient of the logits, through the weights and through an optional loss that evens out the load.
    RouteBackward = 21, "route_backward" (
        /// The forward pass's input.
        logits: Read,
        /// What the forward pass wrote.
        picks: Read,
        /// f32, packed, `[tokens, top_k]`.
        grad_weights: Read,
        /// Of either float type, `[tokens, experts]`. Overwritten.
        grad_logits: Write,
    ) {
        /// As in the forward pass.
        softmax: Flag,
        /// As in the forward pass.
        normalize: Flag,
        /// As in the forward pass.
        scale: f64,
        /// The groups that the assignments made. Needed with `balance`.
        groups: Option<V>,
        /// The factor on the loss `sum(f * P)` over the experts, where `f = length * experts / (tokens * top_k)` is held
        /// fixed, and `P` is the mean of `p / sum(p)` over the tokens.
        balance: f64,
    }

    /// Gives each assignment a row in its expert's group, in the order of the assignments. An assignment that is no
    /// expert gets row -1.
    Assign = 22, "assign" (
        /// i32, packed, `[tokens, top_k]`.
        picks: Read,
        /// `[experts, 2]`.
        groups: Write,
        /// i32, packed, `[tokens, top_k]`: the row of each assignment.
        slots: Write,
        /// i32, `[rows]`: the assignment in each row as `token * top_k + k`, or -1 in padding and spare rows. There are
        /// at least [`group_capacity`](super::group_capacity) rows.
        sources: Write,
    ) {
        /// i32, `[experts]`: the group of each expert, or -1 for none, if experts have no groups of their own. Of a token's
        /// assignments to one group, only the first gets a row. Since version 1.3.
        #[since(3)]
        destinations: Option<V>,
    }

    /// Produces each row's token, `x[sources[row] / top_k]`, or zero where the source is negative.
    ///
    /// With `weights` it is also the gradient of `combine`'s rows.
    Dispatch = 23, "dispatch" (
        /// Float, `[tokens, width]`.
        x: Read,
        /// i32, `[rows]`.
        sources: Read,
        /// The groups of the rows.
        groups: Read,
    ) {
        /// The result, `[rows, width]`.
        outputs: Outputs<V>,
        /// The assignments of each token. Not zero.
        top_k: u64,
        /// f32, packed, `[tokens, top_k]`: a factor on each assignment's row.
        weights: Option<V>,
        /// As in `quantize`. A plain result is of either float type. Since version 1.3.
        #[since(3)]
        requantize: Flag,
    }

    /// `out[t] = addend[t] + sum(weights[t, k] * rows[slots[t, k]])`, summed in f32 in the order of `k`.
    ///
    /// Without `weights` it is also the gradient of `dispatch`'s input.
    Combine = 24, "combine" (
        /// Float, `[rows, width]`.
        rows: Read,
        /// i32, packed, `[tokens, top_k]`.
        slots: Read,
        /// `[tokens, width]`.
        out: Write,
    ) {
        /// f32, packed, `[tokens, top_k]`; if absent, ones.
        weights: Option<V>,
        /// `[tokens, width]`.
        addend: Option<V>,
        /// A negative slot adds nothing, and a token that has only those is left as it is. Since version 1.3.
        #[since(3)]
        partial: Flag,
    }

    /// The gradient of `combine`'s weights: `grad_out[t] . rows[slots[t, k]]`.
    CombineBackward = 25, "combine_backward" (
        /// Float, `[tokens, width]`.
        grad_out: Read,
        /// The forward pass's rows.
        rows: Read,
        /// The forward pass's slots.
        slots: Read,
        /// f32, packed, `[tokens, top_k]`. Overwritten.
        grad_weights: Write,
    ) {}

    /// Measures what quantizing has done to `x`, which is rounded to BF16 as it is read. `q` is what the quantized
    /// tensor's byte for a value stands for.
    Inspect = 26, "inspect" (
        /// Float, `[m, n]` or `[matrices, m, n]`.
        x: Read,
        /// One f32, not negative, which is raised to the largest magnitude. Once it is not finite it stays so.
        amax: Write,
        /// Five f32, to which it adds in an order that does not change from run to run: the number of values that are
        /// not zero; of those that are saturated, whose byte is the format's largest or its negative while
        /// `|x| > |q| (1 + 2^-7)`; of those that are flushed, where `q` is zero and `x` is not; the sum of `x^2`; and
        /// that of `(x - q)^2`. They are unspecified if `x` is not finite, and unchanged without a quantized tensor.
        sums: Write,
    ) {
        /// Quantized, of the shape of `x`.
        image: Option<V>,
        /// The quantized tensor has the last two axes swapped.
        transposed: Flag,
        /// The groups of the rows of a matrix `x`.
        groups: Option<V>,
    }

    /// QK-norm and RoPE: `rms_norm` of each head, whose result may be rounded to the type of `x`, and then `rope`. Since
    /// version 1.3.
    #[since(3)]
    NormRope = 27, "norm_rope" (
        /// Float, `[tokens, heads, size]`: the heads of the queries, and then those of the keys.
        x: Read,
        /// Of either float type, packed, `[2, size]`: the norm's weight for the queries, and that for the keys.
        weight: Read,
        /// As in `rope`, or with fewer pairs. Then only the first values of each head are rotated, as if they were all.
        table: Read,
        /// Of the type and shape of `x`.
        out: Write,
    ) {
        /// How many of the heads are queries: at least one, and not all.
        query_heads: u64,
        /// As in `rms_norm`.
        epsilon: f64,
        /// As in `rope`.
        positions: Option<V>,
    }

    /// Produces the gradient of a packed projection of queries, keys and values, through `rope` or `norm_rope`. The
    /// inverse rotation's result may be rounded to the type of `grad_out`. Since version 1.3.
    #[since(3)]
    RopeBackward = 28, "rope_backward" (
        /// Float, `[tokens, heads, size]`.
        grad_out: Read,
        /// The forward pass's table.
        table: Read,
    ) {
        /// The result, `[tokens, heads * size]`.
        outputs: Outputs<V>,
        /// How many of the first heads were rotated. Not zero. The gradient of the others passes as it is.
        rotated_heads: u64,
        /// As in the forward pass.
        positions: Option<V>,
        /// The input of `norm_rope`, `[tokens, rotated_heads, size]`, if that was the forward pass. It and the four
        /// fields after it need each other.
        x: Option<V>,
        /// As in `norm_rope`.
        weight: Option<V>,
        /// Of either float type, packed, `[2, size]`. The gradient of `weight` is added to it.
        grad_weight: Option<V> as Write,
        /// As in `norm_rope`.
        query_heads: u64,
        /// As in `norm_rope`.
        epsilon: f64,
        /// Of either float type, packed, `[heads * size]`. The sum of the result's rows is added to it.
        grad_bias: Option<V> as Write,
    }

    /// `out[row] = x[sources[row] / top_k]`, bit for bit. A row whose source is out of range, as -1 is, is left as it is.
    /// Since version 1.3.
    #[since(3)]
    Gather = 29, "gather" (
        /// Of any type that is not quantized, `[tokens, width]`.
        x: Read,
        /// i32, `[rows]`.
        sources: Read,
        /// Of the type of `x`, `[rows, width]`.
        out: Write,
    ) {
        /// The assignments of each token. Not zero.
        top_k: u64,
    }

    /// Changes the results of `attention` to those of a softmax with one more score, whose value is zero. With
    /// `total = ln(exp(log_sum_exp) + exp(sink))`, `out` is multiplied by `exp(log_sum_exp - total)`, and `log_sum_exp`
    /// becomes `total`. Given those two, `attention_backward` needs no sinks. Since version 1.3.
    #[since(3)]
    Sinks = 30, "sinks" (
        /// Of either float type, `[heads]`.
        sinks: Read,
        /// As in `attention`.
        out: Write,
        /// As in `attention`.
        log_sum_exp: Write,
    ) {}

    /// The gradient of each sink: the sum of `-exp(sink - log_sum_exp) * (grad_out . out)` over its head's queries. Since
    /// version 1.3.
    #[since(3)]
    SinksBackward = 31, "sinks_backward" (
        /// The forward pass's sinks.
        sinks: Read,
        /// As the forward pass left it.
        out: Read,
        /// As the forward pass left it.
        log_sum_exp: Read,
        /// The gradient of `out`.
        grad_out: Read,
        /// Of either float type, `[heads]`. The gradient is added to it.
        grad_sinks: Write,
    ) {}

    /// `out = factor * x`, for views of one shape, in f32, BF16 or F16, with any strides. Since version 1.3.
    #[since(3)]
    Multiply = 32, "multiply" (
        /// The values.
        x: Read,
        /// The products.
        out: Write,
    ) {
        /// It is rounded to f32.
        factor: f64,
        /// Added where the last two indices are equal.
        diagonal: f64,
    }

    /// Nesterov's momentum, which Muon starts with, on vectors of one float type. Since version 1.3.
    ///
    /// With `g` clipped as in `adamw`, the momentum becomes `m = beta m + (1 - beta) g`, rounded as the first moment is
    /// there. The gradient then becomes `beta m + (1 - beta) g`. If `sum_squares` is not finite, nothing changes.
    #[since(3)]
    Nesterov = 33, "nesterov" (
        /// Before clipping.
        gradient: Write,
        /// `m`.
        momentum: Write,
        /// As in `adamw`. Only the seed is used.
        step: Read,
        /// As in `adamw`.
        sum_squares: Read,
    ) {
        /// The momentum's rate of decay.
        beta: f64,
        /// As in `adamw`.
        clip: f64,
        /// As in `adamw`.
        first_index: u64,
    }

    /// `w = w (1 - rate decay) - rate direction`, on vectors of one float type, rounded as the weight is in `adamw`. If
    /// `sum_squares` is not finite, nothing changes. Since version 1.3.
    #[since(3)]
    Sgd = 34, "sgd" (
        /// `w`.
        weight: Write,
        /// What stands for the gradient.
        direction: Read,
        /// As in `adamw`. The corrections are not used.
        step: Read,
        /// As in `adamw`.
        sum_squares: Read,
    ) {
        /// The weight decay.
        decay: f64,
        /// As in `adamw`.
        first_index: u64,
    }

    /// `out = x * factor / max(sqrt(sum(x^2)), epsilon)` in each row, summed in an order that does not change from run to
    /// run. A row may be a whole matrix. Since version 1.3.
    #[since(3)]
    Normalize = 35, "normalize" (
        /// Float, `[rows, width]`.
        x: Read,
        /// Float or F16, of the same shape.
        out: Write,
    ) {
        /// The norm that the rows get.
        factor: f64,
        /// Keeps the divisor above zero.
        epsilon: f64,
    }

    /// Raises each head's maximum to `factor` times its largest `log_sum_exp`. A NaN is passed over. Since version 1.3.
    #[since(3)]
    HeadMaxima = 36, "head_maxima" (
        /// As `attention` wrote it.
        log_sum_exp: Read,
        /// f32, `[heads]`.
        maxima: Write,
    ) {
        /// Above zero.
        factor: f64,
    }

    /// The gradients of both factors of a GEMM's thin term, from one pass over that of its result. Since version 1.3.
    #[since(3)]
    ThinBackward = 37, "thin_backward" (
        /// Float, `[m, n]`.
        grad_out: Read,
        /// `[m, rank]`.
        a: Read,
        /// `[n, rank]`.
        b: Read,
        /// Overwritten with `grad_out b`.
        grad_a: Write,
        /// Of either float type. `grad_out^T a` is added to it.
        grad_b: Write,
    ) {}
}

impl<V> Op<V> {
    /// The outputs of a producer: an op whose result can be written as quantized tensors.
    pub fn outputs(&self) -> Option<&Outputs<V>> {
        match self {
            Self::Quantize(Quantize { outputs, .. })
            | Self::RmsNorm(RmsNorm { outputs, .. })
            | Self::RmsNormBackward(RmsNormBackward { outputs, .. })
            | Self::SwiGlu(SwiGlu { outputs, .. })
            | Self::SwiGluBackward(SwiGluBackward { outputs, .. })
            | Self::Dispatch(Dispatch { outputs, .. })
            | Self::RopeBackward(RopeBackward { outputs, .. }) => Some(outputs),
            Self::CrossEntropy(op) if op.outputs.has_images() => Some(&op.outputs),
            Self::Gemm(op) if op.swiglu.is_set() => Some(&op.outputs),
            _ => None,
        }
    }

    /// The groups of a producer's rows.
    pub fn output_groups(&self) -> Option<&V> {
        match self {
            Self::Quantize(Quantize { groups, .. })
            | Self::SwiGlu(SwiGlu { groups, .. })
            | Self::SwiGluBackward(SwiGluBackward { groups, .. }) => groups.as_ref(),
            Self::Dispatch(op) => Some(&op.groups),
            Self::Gemm(op) if op.swiglu.is_set() => op.groups.as_ref(),
            _ => None,
        }
    }

    /// Whether it is attention whose keys lie in two parts, which a host can join.
    pub fn has_key_tail(&self) -> bool {
        matches!(
            self,
            Self::Attention(Attention { k_tail: Some(_), .. })
                | Self::AttentionBackward(AttentionBackward { k_tail: Some(_), .. })
        )
    }

    /// The same producer with other outputs. Any other op is returned as it is.
    #[must_use]
    pub fn with_outputs(self, outputs: Outputs<V>) -> Self {
        match self {
            Self::Quantize(op) => op.outputs(outputs).into(),
            Self::RmsNorm(op) => op.outputs(outputs).into(),
            Self::RmsNormBackward(op) => op.outputs(outputs).into(),
            Self::SwiGlu(op) => op.outputs(outputs).into(),
            Self::SwiGluBackward(op) => op.outputs(outputs).into(),
            Self::Dispatch(op) => op.outputs(outputs).into(),
            Self::RopeBackward(op) => op.outputs(outputs).into(),
            Self::CrossEntropy(op) if op.gradient_scale.is_some() => op.outputs(outputs).into(),
            Self::Gemm(op) if op.swiglu.is_set() => op.outputs(outputs).into(),
            other => other,
        }
    }
}

/// What an op offers to a caller that recomputes values.
impl<V: Copy> Op<V> {
    /// The two ops that this one fuses, if either is of use without the other.
    pub fn halves(&self) -> Option<[Self; 2]> {
        let Self::Gemm(gemm) = self else { return None };
        gemm.split().map(|(matmul, swiglu)| [matmul.into(), swiglu.into()])
    }

    /// A faster form of a producer, if it has one, for when all but its outputs are as an earlier run left them.
    pub fn reusing_statistics(&self) -> Option<Self> {
        let Self::RmsNorm(norm) = self else { return None };
        Some(norm.again(true).into())
    }
}

impl<V: Copy> Gemm<V> {
    /// The two ops that a GEMM with `swiglu` stands for.
    pub fn split(&self) -> Option<(Self, SwiGlu<V>)> {
        let matmul = self.swiglu(false).outputs(Outputs::default()).image(None).scratch(false);
        let swiglu = SwiGlu::new(self.out).groups(self.groups).outputs(self.outputs).image(self.image);
        self.swiglu.is_set().then_some((matmul.activation(Activation::SILU), swiglu.activation(self.activation)))
    }

    /// Whether it has a thin term or a `linear` one, which a host can run apart.
    pub fn has_further_term(&self) -> bool {
        self.thin_a.is_some() || self.linear != 0.0
    }

    /// The two GEMMs that one with a thin term and without `swiglu` stands for, but for its `addend`. The thin one is first.
    pub fn terms(&self) -> Option<[Self; 2]> {
        let thin = Gemm::new(self.thin_a?, self.thin_b?, self.out).groups(self.groups).accumulate(self.accumulate);
        Some([thin, self.thin_a(None).thin_b(None).addend(None).accumulate(true)])
    }
}

impl<V: Copy> CrossEntropy<V> {
    /// The two ops that a loss with `outputs` stands for.
    pub fn split(&self) -> Option<(Self, Quantize<V>)> {
        let quantize = Quantize::new(self.logits).outputs(self.outputs);
        self.outputs.has_images().then_some((self.outputs(Outputs::default()), quantize))
    }
}

impl<V: Copy> SwiGlu<V> {
    /// The op that writes its `image` alone.
    pub fn image_alone(&self) -> Option<Quantize<V>> {
        let outputs = Outputs { rows: Some(self.image?), ..Outputs::default() };
        Some(Quantize::new(self.gate_up).groups(self.groups).outputs(outputs))
    }
}

impl<V: Copy> SwiGluBackward<V> {
    /// The op that writes its `forward` alone, unless that is weighted.
    pub fn forward_alone(&self) -> Option<SwiGlu<V>> {
        let outputs =
            Outputs { transposed: Some(self.forward.filter(|_| self.weights.is_none())?), ..Outputs::default() };
        Some(SwiGlu::new(self.gate_up).groups(self.groups).outputs(outputs).activation(self.activation))
    }
}

impl Attention<View> {
    /// The factor on the scores.
    pub fn score_scale(&self) -> f32 {
        score_scale(self.scale, &self.q)
    }
}

impl AttentionBackward<View> {
    /// The forward pass that it belongs to.
    pub fn forward(&self) -> Attention<View> {
        let forward = Attention::new(self.q, self.k, self.v, self.out, self.log_sum_exp);
        forward.scale(self.scale).documents(self.documents).window(self.window).k_tail(self.k_tail)
    }

    /// The factor on the scores.
    pub fn score_scale(&self) -> f32 {
        score_scale(self.scale, &self.q)
    }
}

fn score_scale(scale: f64, q: &View) -> f32 {
    // `core` has no square root of floats. This one has 48 bits after the point.
    let root = (u128::from(q.shape[3] as u32) << 96).isqrt() as f64 / (1u64 << 48) as f64;
    (if scale == 0.0 { 1.0 / root } else { scale }) as f32
}
