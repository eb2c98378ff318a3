/* Generated from src/ by `make`: edit the sources. MIT licence: see the end. */

/* dnnl_lite: matmul, inner product, convolution and recurrent layers in one C header, on kernels
 * that are generated at run time.
 *
 * In one C or C++ file, define DNNL_LITE_IMPLEMENTATION before including this header. It needs
 * C99 or C++11, and no flag but -pthread on older systems. Then create an op, run it as often as
 * you like, and destroy it:
 *
 *     dnl_inner_product_desc desc = {
 *         .src = DNL_TENSOR(DNL_F32, batch, 784),
 *         .weights = DNL_CONSTANT(w, DNL_F32, 128, 784),
 *         .bias = DNL_CONSTANT(b, DNL_F32, 128),
 *         .post = {dnl_activation(DNL_RELU)},
 *     };
 *     dnl_error error;
 *     dnl_op *layer = dnl_inner_product(&desc, &error);
 *     if (!layer) puts(error.message);
 *
 *     dnl_args args = {.src = x, .dst = y};
 *     dnl_status status = dnl_run(layer, &args);
 *     dnl_destroy(layer);
 *
 * A field left zero means the usual thing, so before C++20 write `dnl_args args{}; args.src = x;`.
 * Shapes and formulas are PyTorch's. Creation allocates, packs the constants and generates code, so
 * do it while loading. The descriptor is not needed afterwards.
 *
 * OPS
 *     dnl_matmul         a matrix product, with any strides and batch dimensions
 *     dnl_inner_product  a fully connected layer, and its gradients
 *     dnl_conv           convolution in one to three dimensions, and its gradients
 *     dnl_rnn            an LSTM, GRU or plain recurrent layer, and its gradients
 *     dnl_map            elementwise: activate, convert, reorder, pool or upsample
 *     dnl_brgemm         the kernel under the products, for building your own
 *     dnl_sgemm          a BLAS-like call, with nothing to create
 *
 * PROMISES
 *  1. A run makes no allocation, lock or system call outside the executor, and generates no code.
 *  2. No thread starts unless you make a pool. Jobs never wait for each other.
 *  3. One descriptor on one machine gives the same bits for any executor, thread count, job order
 *     and alignment. Jobs compute in the caller's floating-point mode.
 *  4. Nothing outside your tensors is read or written, gaps between rows included, and they need
 *     only their element's alignment. dst is not read unless it is summed into. It may be exactly
 *     a map's src or a post-op's operand.
 *  5. Ops share nothing. One op runs on many threads at once if each brings scratch. If two runs
 *     meet on the op's own scratch, one gets DNL_BUSY. The only global state is dnl_sgemm's cache,
 *     and a record of the processor's features that is written once.
 *  6. Integer sums are exact modulo 2^32.
 *  7. Floats accumulate in f32: a sum of k products and a bias is off by at most about k * 2^-24
 *     times the sum of their magnitudes. NaN and infinity reach the outputs that a plain loop gives
 *     them, and no others. bf16 products may treat subnormals as zero. See also dnl_algorithm.
 *  8. Narrowing rounds to nearest even. f16, bf16 and e5m2 overflow to infinity, e4m3 saturates at
 *     448 and keeps NaN, and integers saturate and turn NaN into 0.
 *  9. Every valid descriptor works on every machine. A bad one gets a message that names the
 *     field. The library never prints or aborts.
 * 10. Code pages are never writable and executable at once. Where the system refuses them, the
 *     portable back end runs, and dnl_describe says so.
 *
 * LIMITS
 *     A tensor has at most 6 dimensions, and spans at most 2^48 elements (2^29 in 32-bit programs).
 *     An op has at most 8 post-ops, and uses at most 64 threads. Code is generated for x86-64 with
 *     AVX2 or better. Other processors get the portable back end, and so may an op whose strides
 *     run to gigabytes. The AMX kernels have been tested only under emulation.
 *
 * CONFIGURATION
 *     DNNL_LITE_IMPLEMENTATION  compile the library into this file
 *     DNNL_LITE_STATIC          keep every function private to this file
 *     DNNL_LITE_API             your own linkage for the public functions
 *     DNNL_LITE_NO_JIT          leave out generated code
 *     DNNL_LITE_NO_THREADS      leave out the pool
 */
#ifndef DNL_API_H
#define DNL_API_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define DNNL_LITE_VERSION_MAJOR 0
#define DNNL_LITE_VERSION_MINOR 1
#define DNNL_LITE_VERSION_PATCH 0
#define DNNL_LITE_VERSION "0.1.0"

#ifndef DNNL_LITE_API
#if defined(DNNL_LITE_STATIC) && defined(__GNUC__)
#define DNNL_LITE_API static __attribute__((unused))
#elif defined(DNNL_LITE_STATIC)
#define DNNL_LITE_API static
#else
#define DNNL_LITE_API extern
#endif
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---------------------------------------------------------------------------------- */

typedef enum dnl_status {
    DNL_OK,
    DNL_INVALID, /* a bad descriptor or argument, or a call that does not suit the op */
    DNL_NO_MEMORY,
    DNL_MISSING_POINTER,    /* the op, the arguments or a live tensor is null */
    DNL_UNEXPECTED_POINTER, /* for a constant, or a bias, scale or workspace that the op lacks */
    DNL_ALIASED,            /* an output, the scratch or the workspace overlaps another tensor */
    DNL_SMALL_SCRATCH,
    DNL_BAD_SIZE,    /* a size that is negative, or over the maximum given at creation */
    DNL_BUSY,        /* another run is using the op's own scratch */
    DNL_DEVICE_ERROR /* only from dnnl_lite_gpu.h: OpenCL is missing, or refused something */
} dnl_status;

/* Creation returns null on failure, and says why here. Every function that takes a dnl_error also
 * accepts null. */
typedef struct dnl_error {
    dnl_status status;
    char message[400];
} dnl_error;

DNNL_LITE_API const char *dnl_status_text(dnl_status status);

/* ---- Tensors --------------------------------------------------------------------------------- */

typedef enum dnl_type {
    DNL_NO_TYPE, /* the tensor is left out */
    DNL_F32,
    DNL_BF16,
    DNL_F16,
    DNL_F8_E4M3,
    DNL_F8_E5M2,
    DNL_S32,
    DNL_S8,
    DNL_U8
} dnl_type;

#define DNL_MAX_RANK 6

/* A constant tensor is copied and packed at creation, so its data may be freed afterwards. A live
 * one is passed at each run. */
typedef struct dnl_tensor {
    dnl_type type;
    int rank;
    int64_t shape[DNL_MAX_RANK];
    int64_t strides[DNL_MAX_RANK]; /* in elements, of any sign; all zero means dense row-major */
    const void *data;              /* not null: the tensor is constant */
    bool constant;                 /* makes null data an error rather than a live tensor */
} dnl_tensor;

/* DNL_TENSOR(DNL_F32, rows, columns) is live, and DNL_CONSTANT(data, DNL_F32, rows, columns) is
 * constant. DNL_STRIDED(tensor, row_stride, 1) is the same tensor with other strides, where
 * a 0 beside other numbers repeats. A tensor "broadcasts" as in NumPy: shapes line up from the last
 * dimension, and one that is missing or of size 1 repeats. */
#define DNL_TENSOR(type, ...) dnl_make_tensor(NULL, false, type, DNL_DIMS(__VA_ARGS__))
#define DNL_CONSTANT(data, type, ...) dnl_make_tensor(data, true, type, DNL_DIMS(__VA_ARGS__))
#define DNL_STRIDED(tensor, ...) dnl_with_strides(tensor, DNL_DIMS(__VA_ARGS__))

/* The same memory, seen with its last two dimensions exchanged. */
DNNL_LITE_API dnl_tensor dnl_transposed(dnl_tensor tensor);
/* The same shape (N, C, ...), stored densely with the channels innermost. */
DNNL_LITE_API dnl_tensor dnl_channels_last(dnl_tensor tensor);
/* Part of the same memory: `count` places along one dimension, `step` apart. The part starts at
 * whichever address you give for it, so two ops can write the two halves of a concatenation. */
DNNL_LITE_API dnl_tensor dnl_sliced(dnl_tensor tensor, int dimension, int64_t count, int64_t step);
/* The bytes from the lowest element to the end of the highest; 0 if empty or invalid. */
DNNL_LITE_API size_t dnl_tensor_bytes(dnl_tensor tensor);

/* What the macros expand to. They pad their list to seven numbers, to catch one too many. */
#define DNL_END INT64_MIN
#define DNL_EXPAND(x) x
#define DNL_DIMS(...) \
    DNL_EXPAND(DNL_SEVEN(__VA_ARGS__, DNL_END, DNL_END, DNL_END, DNL_END, DNL_END, DNL_END, 0))
#define DNL_SEVEN(a, b, c, d, e, f, g, ...) \
    (int64_t)(a), (int64_t)(b), (int64_t)(c), (int64_t)(d), (int64_t)(e), (int64_t)(f), (int64_t)(g)
DNNL_LITE_API dnl_tensor dnl_make_tensor(const void *data, bool constant, dnl_type type, int64_t a,
                                         int64_t b, int64_t c, int64_t d, int64_t e, int64_t f,
                                         int64_t g);
DNNL_LITE_API dnl_tensor dnl_with_strides(dnl_tensor tensor, int64_t a, int64_t b, int64_t c,
                                          int64_t d, int64_t e, int64_t f, int64_t g);

/* ---- Post-ops -------------------------------------------------------------------------------- */

/* Post-ops apply in order to each result x, in f32, before it is stored. */
typedef enum dnl_post_kind {
    DNL_NO_POST, /* an unused place in the chain */

    /* Activations without parameters: dnl_activation(DNL_RELU), or just {DNL_RELU}. */
    DNL_RELU,
    DNL_GELU,      /* by erf */
    DNL_GELU_TANH, /* the tanh approximation */
    DNL_TANH,
    DNL_SIGMOID,
    DNL_SWISH,       /* x * sigmoid(x) */
    DNL_HARDSWISH,   /* x * hardsigmoid(x) */
    DNL_HARDSIGMOID, /* clip(x / 6 + 1 / 2, 0, 1) */
    DNL_MISH,
    DNL_SOFTPLUS,
    DNL_ABS,
    DNL_SQUARE,
    DNL_SQRT,
    DNL_EXP,
    DNL_LOG,
    DNL_ROUND, /* to nearest even; it has no derivative */

    /* Activations with parameters, which must come from their constructors below. */
    DNL_LEAKY_RELU, /* x > 0 ? x : slope * x */
    DNL_ELU,        /* x > 0 ? x : alpha * (exp(x) - 1) */
    DNL_CLIP,
    DNL_LINEAR, /* scale * x + shift */
    DNL_POW,

    /* Binary, x op operand: dnl_binary(DNL_ADD, tensor). The operand broadcasts to dst by shape.
     * Comparisons give 1 or 0. Min and max give NaN if either side is NaN. */
    DNL_ADD,
    DNL_SUB,
    DNL_MUL,
    DNL_DIV,
    DNL_MIN,
    DNL_MAX,
    DNL_PRELU, /* x > 0 ? x : x * operand */
    DNL_EQ,
    DNL_NE,
    DNL_LT,
    DNL_LE,
    DNL_GT,
    DNL_GE,

    DNL_SUM /* from dnl_sum */
} dnl_post_kind;

#define DNL_MAX_POST 8

typedef struct dnl_post {
    dnl_post_kind kind;
    float alpha, beta;
    bool has_parameters; /* set by the constructors, so that a forgotten alpha is not taken for 0 */
    bool derivative;
    dnl_type sum_type;
    dnl_tensor operand; /* if it is live, pass it in args.post, at this post-op's index */
} dnl_post;

DNNL_LITE_API dnl_post dnl_activation(dnl_post_kind kind);
DNNL_LITE_API dnl_post dnl_leaky_relu(float slope);
DNNL_LITE_API dnl_post dnl_elu(float alpha);
DNNL_LITE_API dnl_post dnl_clip(float low, float high);
DNNL_LITE_API dnl_post dnl_linear(float scale, float shift);
DNNL_LITE_API dnl_post dnl_pow(float exponent);
DNNL_LITE_API dnl_post dnl_binary(dnl_post_kind kind, dnl_tensor operand);
/* x + scale * dst, where dst is the stored number, whatever dst_scale and dst_zero_point are. With
 * a scale of 0, dst is not read. */
DNNL_LITE_API dnl_post dnl_sum(float scale);
/* The same, reading dst as another type of the same size. A diff_bias of a different size is read
 * as its own type. */
DNNL_LITE_API dnl_post dnl_sum_as(float scale, dnl_type type);
/* x * f'(saved), where `saved` holds the activation's input. For relu its output serves too. Where
 * relu, clip, abs or a hard activation is flat, and at clip's bounds, it gives 0 whatever x is. */
DNNL_LITE_API dnl_post dnl_derivative(dnl_post activation, dnl_tensor saved);

/* ---- Quantization ---------------------------------------------------------------------------- */

/* A stored number q stands for scale * (q - zero_point). Scales are f32. Zero points are s32, s8 or
 * u8, and belong to integer tensors (the weights have one only if src is an integer too). Each is
 * constant or live, and broadcasts to dst by shape as a bias does: [1] is per tensor, [n] per
 * channel and [m, 1] per row. In a product, those of src are the same along a row of dst, and those
 * of the weights along a column.
 *
 *     sum = sum over k of (src - src_zero_point) * (weights - weights_zero_point) + integer bias
 *     y   = post(sum * src_scale * weights_scale + floating-point bias)
 *     dst = saturate(round(y / dst_scale) + dst_zero_point)
 *
 * So an integer bias is in the units of the sum, and a floating-point one in those of y. Ties round
 * to even, and a floating-point dst is only narrowed. A map's sum is src - src_zero_point. */
typedef struct dnl_quantization {
    dnl_tensor src_scale, src_zero_point;
    dnl_tensor weights_scale, weights_zero_point;
    dnl_tensor dst_scale, dst_zero_point;
} dnl_quantization;

/* ---- Options --------------------------------------------------------------------------------- */

typedef enum dnl_isa {
    DNL_ISA_BEST,
    DNL_ISA_PORTABLE, /* plain C, with no generated code */
    DNL_ISA_AVX2,     /* with AVX-VNNI where present */
    DNL_ISA_AVX512,   /* with VNNI and BF16 where present */
    DNL_ISA_AMX
} dnl_isa;

typedef enum dnl_math {
    DNL_MATH_STRICT,
    DNL_MATH_BF16 /* f32 operands may be rounded to bf16, where that multiplies faster */
} dnl_math;

/* Your job system. parallel_for calls job(context, i) once for each i below count, which is at most
 * `workers`, and returns when all have finished. They may run in any order and on any threads, even
 * one by one: each job takes tasks from the others until none is left. A run may call it several
 * times, or not at all if the work is small. */
typedef void dnl_job(void *context, int index);
typedef struct dnl_executor {
    int workers; /* how many jobs can run at once, counting the calling thread if it helps */
    void (*parallel_for)(void *user, int count, dnl_job *job, void *context);
    void *user;
} dnl_executor;

/* Give both functions or neither. The memory needs only malloc's alignment. Only creating and
 * destroying call them. Pages for code come from the system instead. */
typedef struct dnl_allocator {
    void *(*allocate)(void *user, size_t bytes);
    void (*release)(void *user, void *memory);
    void *user;
} dnl_allocator;

typedef struct dnl_options {
    dnl_executor executor;   /* zero: run on the calling thread */
    dnl_allocator allocator; /* zero: malloc and free */
    dnl_isa max_isa;         /* a cap: the op takes the best that the processor has, up to this */
    dnl_math math;
    /* The op keeps no working memory, and each run brings dnl_inspect(op).scratch_bytes of it in
     * args.scratch. It holds nothing between runs, so ops that take turns can share one buffer. */
    bool caller_scratch;
} dnl_options;

#ifndef DNNL_LITE_NO_THREADS
/* The built-in executor. `threads` counts the caller, and 0 means one for each CPU that the process
 * may use. `allocator` may be null. Idle workers sleep. Ops may share a pool, which must outlive
 * their runs; a run that finds it taken does its work on its own thread. */
typedef struct dnl_pool dnl_pool;
DNNL_LITE_API dnl_pool *dnl_pool_create(int threads, const dnl_allocator *allocator,
                                        dnl_error *error);
DNNL_LITE_API dnl_executor dnl_pool_executor(dnl_pool *pool);
DNNL_LITE_API void dnl_pool_destroy(dnl_pool *pool);
#endif

/* ---- Creating an op -------------------------------------------------------------------------- */

/* The types that a product takes:
 *
 *     src                     weights                       dst
 *     f32                     f32, bf16, f16, fp8, s8, u8   any
 *     bf16                    bf16, f16, fp8, s8, u8        any
 *     f16                     f16                           any
 *     fp8                     fp8                           any
 *     s8, u8                  s8, u8                        any
 *
 * A dst that is left out is dense. Its type is f32 where there are scales, otherwise s32 for a
 * product of integers, and otherwise that of src. One with a type and rank 0 gets only its shape
 * inferred. A bias or a post-op's operand may have any type, but an integer bias needs an integer
 * src. */
typedef struct dnl_op dnl_op;

/* dst[..., m, n] = post(src[..., m, k] * weights[..., k, n] + bias). The leading dimensions
 * broadcast against each other, and the bias broadcasts to dst. */
typedef struct dnl_matmul_desc {
    dnl_tensor src, weights, bias, dst;
    dnl_post post[DNL_MAX_POST];
    dnl_quantization quantization;
    bool dynamic; /* m is a maximum: see dnl_run_sized */
    dnl_options options;
} dnl_matmul_desc;

DNNL_LITE_API dnl_op *dnl_matmul(const dnl_matmul_desc *desc, dnl_error *error);

/*                           reads             writes
 *     DNL_FORWARD           src, weights      dst
 *     DNL_BACKWARD_DATA     diff_dst, weights diff_src
 *     DNL_BACKWARD_WEIGHTS  diff_dst, src     diff_weights, and diff_bias if there is a bias
 *
 * A gradient has the type and layout that the descriptor gives its tensor. Backward passes take
 * floating-point types and no quantization. Their post-ops apply to the gradient that they write,
 * and cannot be forward activations: go back through one with dnl_derivative, scale with DNL_MUL,
 * and clip with DNL_MIN and DNL_MAX. Gradients overwrite, unless dnl_sum accumulates them.
 * diff_bias gets the sum too, and each post-op whose operand is one number. */
typedef enum dnl_pass {
    DNL_FORWARD,
    DNL_BACKWARD_DATA,
    DNL_BACKWARD_WEIGHTS,
    DNL_BACKWARD /* only for dnl_rnn, which finds all its gradients in one pass */
} dnl_pass;

/* dst[batch, outputs] = post(src[batch, inputs] * weights[outputs, inputs]^T + bias[outputs]).
 * src may be [batch, C, H, W] or the like, in any layout. The weights are then [outputs, C, H, W],
 * or flattened to [outputs, C * H * W]. */
typedef struct dnl_inner_product_desc {
    dnl_pass pass;
    dnl_tensor src, weights, bias, dst;
    dnl_post post[DNL_MAX_POST];
    dnl_quantization quantization;
    bool dynamic; /* the batch is a maximum: see dnl_run_sized */
    dnl_options options;
} dnl_inner_product_desc;

DNNL_LITE_API dnl_op *dnl_inner_product(const dnl_inner_product_desc *desc, dnl_error *error);

/* A small f32 kernel, such as 3x3, may take fewer multiplications by Winograd's method, whose
 * rounding error is up to about twice that of the plain sum. It is used only on tiles of the image
 * whose values are finite and of similar size, so an outlier costs an output whose window does not
 * hold it at most about 2e-5 of that window's magnitude. */
typedef enum dnl_algorithm {
    DNL_FASTEST,
    DNL_DIRECT /* always the plain sum */
} dnl_algorithm;

/* Convolution in one to three dimensions, as torch.nn.Conv2d and its kin:
 *
 *     src      [batch, inputs, H, W]                in any layout, such as dnl_channels_last
 *     weights  [outputs, inputs / groups, KH, KW]
 *              [inputs, outputs / groups, KH, KW]   if transposed
 *     dst      [batch, outputs, OH, OW]             if left out, channels last when src is
 *
 *     OH = (H + all padding - dilation * (KH - 1) - 1) / stride + 1
 *     OH = (H - 1) * stride + dilation * (KH - 1) + 1 - all padding + output_padding  if transposed
 *
 * The bias is [outputs]. A scale or zero point is one number, or for the weights and dst [outputs].
 * Post-op operands broadcast to dst by shape, so one for each channel is [outputs, 1, 1]. Padding
 * is real zeros, also where src has a zero point. That must be a value of src's type, and the
 * weights cannot have one. The gaps that a transposed or backward pass leaves between pixels are
 * not multiplied, but the zeros around them may be. src cannot be a constant.
 *
 * The arrays have an entry for each spatial dimension, in the order of the shape: in two dimensions
 * {1} pads only the height. Where a pass spreads pixels out (transposed, or backward data), the
 * strides multiply to at most 4096. */
typedef struct dnl_conv_desc {
    dnl_pass pass;
    dnl_tensor src, weights, bias, dst;
    int64_t stride[3], dilation[3];           /* all zero: 1 */
    int64_t padding[3];                       /* on both sides */
    int64_t padding_begin[3], padding_end[3]; /* more, on one side */
    int64_t groups;                           /* zero: 1 */
    bool transposed;                          /* as torch.nn.ConvTranspose2d */
    int64_t output_padding[3];                /* only if transposed */
    dnl_algorithm algorithm;
    dnl_post post[DNL_MAX_POST];
    dnl_quantization quantization;
    /* The batch is a maximum, and so is a 1-D src's width, which is dnl_run_sized's `length`. A
     * length too short for any output does nothing. */
    bool dynamic;
    dnl_options options;
} dnl_conv_desc;

DNNL_LITE_API dnl_op *dnl_conv(const dnl_conv_desc *desc, dnl_error *error);

/* With x the input, h the hidden state, c the cell state and s the logistic function, and with W x
 * and R h each including its bias, one step of a cell is: */
typedef enum dnl_cell {
    /* i, f, o = s(W x + R h)    g = tanh(W x + R h)    c = f c + i g    h = o tanh(c) */
    DNL_CELL_LSTM,
    /* r, z = s(W x + R h)    n = tanh(W x + r (R h))    h = (1 - z) n + z h */
    DNL_CELL_GRU,
    /* h = f(W x + R h) */
    DNL_CELL_TANH,
    DNL_CELL_RELU,
    DNL_CELL_SIGMOID
} dnl_cell;

typedef enum dnl_direction {
    DNL_ONWARD,
    DNL_REVERSED,
    DNL_BOTH_CONCATENATED, /* onward is direction 0, and reversed is direction 1 */
    DNL_BOTH_SUMMED
} dnl_direction;

typedef enum dnl_gate_order {
    DNL_GATES_PYTORCH, /* LSTM i f g o, peepholes i f o, GRU r z n */
    DNL_GATES_ONNX     /* LSTM i o f g, peepholes i o f, GRU z r n */
} dnl_gate_order;

/* One recurrent layer, as torch.nn.LSTM, GRU and RNN. Stack layers by chaining ops.
 *
 *     src                   [steps, batch, inputs]        batch-major is a matter of strides
 *     weights               [D, gates * hidden, inputs]   W
 *     recurrent_weights     [D, gates * hidden, width]    R
 *     bias, recurrent_bias  [D, gates * hidden]           each optional
 *     peepholes             [D, 3 * hidden]               LSTM: i and f see the old c, o the new
 *     projection            [D, width, hidden]            LSTM: h = projection * (o tanh(c))
 *     dst                   [steps, batch, width]         or 2 * width, if concatenated
 *
 * D is the number of directions, and may be left out if it is 1. Without a projection, width is
 * hidden. src and dst have floating-point types, and dst's is src's if it is left out. States and
 * sums are f32 whatever those are, but the factors of a product may be rounded to bf16 if both src
 * and its weights fit in that. For inference the three matrices may also be f16, fp8, s8 or u8,
 * with a scale that is one number or has one for each row. Live matrices are packed into scratch
 * at each run that is long enough to repay it, so make them constant for streaming.
 *
 * To train, set `training` and pass a workspace, which is refused otherwise. DNL_BACKWARD, with the
 * same descriptor, workspace, lengths and sizes, then reads diff_dst, the matrices and the
 * peepholes. It overwrites each gradient that has a pointer, in the type and layout that the
 * descriptor gives its tensor. */
typedef struct dnl_rnn_desc {
    dnl_pass pass; /* DNL_FORWARD or DNL_BACKWARD */
    dnl_cell cell;
    dnl_direction direction;
    dnl_gate_order gate_order;
    bool reset_first; /* GRU: n = tanh(W x + R (r h)), ONNX's linear_before_reset = 0 */
    bool training;
    dnl_tensor src, weights, recurrent_weights, bias, recurrent_bias, peepholes, projection, dst;
    dnl_tensor weights_scale, recurrent_scale, projection_scale;
    bool dynamic; /* the batch and the steps are maxima: see dnl_run_sized */
    dnl_options options;
} dnl_rnn_desc;

/* What an RNN takes beyond the fields of dnl_args, whose `rnn` points here. */
typedef struct dnl_rnn_args {
    /* Dense: hidden is [D, batch, width] and cell is [D, batch, hidden], with the batch as created.
     * A null input is zeros, and a null output is not written. An output may be its own input. */
    const float *hidden_in, *cell_in;
    float *hidden_out, *cell_out;
    /* [batch], each from 0 to the steps; null means all of them. A sequence's final state is taken
     * at its own end, where a reversed pass starts. Past it, src and diff_dst are not read, and dst
     * and diff_src are zero. */
    const int32_t *lengths;
    const void *recurrent_weights, *recurrent_bias, *peepholes, *projection;
    const void *recurrent_scale, *projection_scale;

    void *workspace; /* of any alignment, and dnl_inspect(op).workspace_bytes long */
    size_t workspace_bytes;
    const float *diff_hidden_out, *diff_cell_out; /* read, like diff_dst */
    float *diff_hidden_in, *diff_cell_in;         /* written, and may be the two above */
    void *diff_recurrent_weights, *diff_recurrent_bias, *diff_peepholes, *diff_projection;
} dnl_rnn_args;

DNNL_LITE_API dnl_op *dnl_rnn(const dnl_rnn_desc *desc, dnl_error *error);

/* dst = post(src), for any strides and types: a reorder, a conversion or an activation. src
 * broadcasts to dst, which upsamples. DNL_MAX with other slices of src as its operands pools. A dst
 * that is left out is row-major whatever src's layout is. It has src's type, or is f32 where there
 * are scales. */
typedef struct dnl_map_desc {
    dnl_tensor src, dst;
    dnl_post post[DNL_MAX_POST];
    dnl_quantization quantization;
    bool dynamic; /* dst's first dimension is a maximum: see dnl_run_sized */
    dnl_options options;
} dnl_map_desc;

DNNL_LITE_API dnl_op *dnl_map(const dnl_map_desc *desc, dnl_error *error);

/* ---- Running an op --------------------------------------------------------------------------- */

/* The address of each live tensor's first element. A tensor with no elements may be null. A forward
 * op refuses a bias, scale or zero point that its descriptor lacks. Other fields that an op has no
 * use for are ignored, so the passes of one layer can share their arguments. */
typedef struct dnl_args {
    const void *src, *weights, *bias;
    void *dst;
    const void *diff_dst;
    void *diff_src, *diff_weights, *diff_bias;
    const void *post[DNL_MAX_POST];
    const void *src_scale, *src_zero_point;
    const void *weights_scale, *weights_zero_point;
    const void *dst_scale, *dst_zero_point;
    void *scratch; /* of any alignment, and apart from every tensor; null: the op's own */
    size_t scratch_bytes;
    const dnl_rnn_args *rnn; /* null is the same as all zeros */
} dnl_args;

/* It returns when the result is complete. A run that returns an error has written nothing. */
DNNL_LITE_API dnl_status dnl_run(dnl_op *op, const dnl_args *args);
/* A dynamic op runs only through this, and any other only through dnl_run. Strides stay as created.
 * `length` is an RNN's steps or a 1-D convolution's width of src; other ops ignore it. A batch or
 * length of 0 does nothing. */
DNNL_LITE_API dnl_status dnl_run_sized(dnl_op *op, const dnl_args *args, int64_t batch,
                                       int64_t length);
/* Repacks each constant that `args` points to, from the layout given at creation, without
 * allocating. It refuses a pointer for a live tensor, and must not overlap a run of the op. */
DNNL_LITE_API dnl_status dnl_update(dnl_op *op, const dnl_args *args);
/* It accepts null. */
DNNL_LITE_API void dnl_destroy(dnl_op *op);

/* ---- Looking inside -------------------------------------------------------------------------- */

/* Pointers in it last as long as the op. */
typedef struct dnl_info {
    dnl_tensor dst; /* what the op writes, with its strides filled in: the next op's src */
    size_t dst_bytes;
    size_t scratch_bytes;
    size_t workspace_bytes; /* of an RNN in training */
    dnl_isa isa;
    const char *algorithm; /* such as "broadcast", "dot", "tiles", "direct" or "winograd 6x6" */
    int mr, nr;            /* the register tile */
    int64_t mc, nc, kc;    /* the cache block */
    int splits;            /* the parts that a long reduction is cut into */
    int64_t tasks;
    const void *code; /* the machine code, or null on the portable back end */
    size_t code_bytes;
} dnl_info;

DNNL_LITE_API dnl_info dnl_inspect(const dnl_op *op);
/* The same as one line of text, with the reason for any fallback. It returns `text`. */
DNNL_LITE_API const char *dnl_describe(const dnl_op *op, char *text, size_t capacity);
DNNL_LITE_API const char *dnl_isa_name(dnl_isa isa);

/* ---- Batch-reduce GEMM ----------------------------------------------------------------------- */

/* The kernel under every product, for building your own operations:
 *
 *     dst[m, n] = post(sum over i of A_i[m, k] * B_i[k, n] + bias)
 *
 * Put dnl_sum(beta) first among the post-ops to add beta * dst. It runs on the calling thread.
 *
 * `src` describes every A_i, and `weights` every B_i. Both are live. If `packed` is set, each B_i
 * goes through dnl_brgemm_pack first, and may have any strides and type. If not, it is read in
 * place, and must be f32 with adjacent columns.
 *
 * With an f32 src a call is one kernel and needs no scratch, so any number of threads may make it
 * at once. Other types go through scratch if the processor cannot multiply them as they are. Among
 * integers, u8 by s8 and s8 by u8 are the fast pairs. */
typedef struct dnl_brgemm_desc {
    dnl_tensor src, weights, bias, dst;
    dnl_post post[DNL_MAX_POST];
    bool packed;
    dnl_options options;
} dnl_brgemm_desc;

typedef struct dnl_pair {
    const void *a, *b;
} dnl_pair;

DNNL_LITE_API dnl_op *dnl_brgemm(const dnl_brgemm_desc *desc, dnl_error *error);
/* The size of one packed B_i. It is read fastest at a multiple of 64 bytes. */
DNNL_LITE_API size_t dnl_brgemm_packed_bytes(const dnl_op *op);
DNNL_LITE_API dnl_status dnl_brgemm_pack(const dnl_op *op, const void *b, void *packed);
/* A_i and B_i are pairs[i]; args.src and args.weights are ignored. */
DNNL_LITE_API dnl_status dnl_brgemm_list(dnl_op *op, const dnl_args *args, const dnl_pair *pairs,
                                         int64_t count);
/* A_i is i * a_step bytes after args.src, and B_i is i * b_step bytes after args.weights. dnl_run
 * does the same with a count of 1. */
DNNL_LITE_API dnl_status dnl_brgemm_strided(dnl_op *op, const dnl_args *args, int64_t count,
                                            int64_t a_step, int64_t b_step);

/* ---- The one-liner --------------------------------------------------------------------------- */

/* C = alpha * op(A) * op(B) + beta * C, row-major, on the calling thread; transa and transb are 'N'
 * or 'T'. It returns 0, or a dnl_status: DNL_INVALID is for another letter, a negative size, or a
 * leading dimension shorter than its row. Any call may create an op for its shape, which a cache
 * keeps, so this call is not for a real-time thread. Any threads may call it at once. */
DNNL_LITE_API int dnl_sgemm(char transa, char transb, int64_t m, int64_t n, int64_t k, float alpha,
                            const float *a, int64_t lda, const float *b, int64_t ldb, float beta,
                            float *c, int64_t ldc);
/* Frees that cache. Call it before unloading a plug-in that used dnl_sgemm. */
DNNL_LITE_API void dnl_sgemm_release(void);

#ifdef __cplusplus
}
#endif

#endif

#if defined(DNNL_LITE_IMPLEMENTATION) && !defined(DNL_IMPLEMENTED)
#define DNL_IMPLEMENTED

/* ================================================================================================
 * src/base/common.h
 * ============================================================================================= */

/* What every file needs: the libc headers, arithmetic and error reports. */
#ifndef DNL_BASE_COMMON_H
#define DNL_BASE_COMMON_H

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__) || defined(_M_X64)
#define DNL_X86_64 1
#else
#define DNL_X86_64 0
#endif

#if DNL_X86_64 && !defined(DNNL_LITE_NO_JIT)
#define DNL_JIT 1
#else
#define DNL_JIT 0
#endif

/* clang-cl has GNU C's extensions without saying so. */
#if defined(__GNUC__) || defined(__clang__)
#define DNL_GNU_C 1
#else
#define DNL_GNU_C 0
#endif

#if DNL_GNU_C && !defined(_WIN32)
#define DNL_PRINTF(string, first) __attribute__((format(printf, string, first)))
#else
#define DNL_PRINTF(string, first)
#endif

#if DNL_GNU_C
#define DNL_MAYBE_UNUSED __attribute__((unused))
#else
#define DNL_MAYBE_UNUSED
#endif

/* Marks a function that only creation calls. Compilers then favour size in its callers too.
 * To clang, `cold` is only -Os, and `minsize` is -Oz. gcc takes a fifth less time over the library
 * with these at -O1. Before version 12, asking for that would drop the user's other flags. */
#if defined(__GNUC__) && defined(__clang__)
#define DNL_COLD __attribute__((cold, noinline, minsize))
#elif defined(__GNUC__) && __GNUC__ >= 12 && defined(__OPTIMIZE__) && !defined(__OPTIMIZE_SIZE__)
#define DNL_COLD __attribute__((cold, noinline, optimize("O1")))
#elif defined(__GNUC__)
#define DNL_COLD __attribute__((cold, noinline))
#else
#define DNL_COLD
#endif

/* For the checks of a run, which are much of a tiny op's time: they should fall straight through.
 */
#if DNL_GNU_C
#define DNL_RARELY(condition) __builtin_expect(!!(condition), 0)
#define DNL_ALWAYS_INLINE static inline __attribute__((always_inline))
#else
#define DNL_RARELY(condition) (!!(condition))
#define DNL_ALWAYS_INLINE static inline
#endif

/* For a loop that gains nothing from the copies that clang would make of it. */
#ifdef __clang__
#define DNL_ROLLED _Pragma("clang loop unroll(disable) vectorize(disable)")
#else
#define DNL_ROLLED
#endif

#define DNL_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define DNL_CLEAR(object) memset(&(object), 0, sizeof(object))

#define DNL_CACHE_LINE 64

static inline int64_t dnl_min(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t dnl_max(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static inline double dnl_smaller(double a, double b)
{
    return a < b ? a : b;
}

static inline double dnl_larger(double a, double b)
{
    return a > b ? a : b;
}

static inline int64_t dnl_abs(int64_t a)
{
    return a < 0 ? -a : a;
}

static inline int64_t dnl_div_up(int64_t a, int64_t b)
{
    return (a + b - 1) / b;
}

static inline int64_t dnl_round_up(int64_t a, int64_t multiple)
{
    return dnl_div_up(a, multiple) * multiple;
}

/* The size of the fewest equal blocks, each a multiple of `unit` and at most about `most`. */
DNL_COLD static int64_t dnl_even_block(int64_t total, int64_t most, int64_t unit)
{
    int64_t units = dnl_max(dnl_div_up(total, unit), 1);
    return dnl_min(total, dnl_div_up(units, dnl_div_up(units, dnl_max(most / unit, 1))) * unit);
}

/* The size of about `count` blocks, each a multiple of `unit`. */
DNL_COLD static int64_t dnl_block_for_count(int64_t total, int64_t count, int64_t unit)
{
    return dnl_min(total, dnl_div_up(dnl_div_up(total, unit), count) * unit);
}

/* How many rows this far apart L1 can hold a line of. At a multiple of a page they share
 * one set. */
static inline int64_t dnl_rows_in_l1(int64_t stride)
{
    enum { WAYS = 8, WAY_BYTES = 4096 };
    return WAYS * (WAY_BYTES / dnl_min(dnl_max(stride & -stride, DNL_CACHE_LINE), WAY_BYTES));
}

/* Rounds up to an odd number of cache lines. Rows that far apart fall in different sets. */
static inline int64_t dnl_odd_lines(int64_t bytes)
{
    return (dnl_div_up(bytes, DNL_CACHE_LINE) | 1) * DNL_CACHE_LINE;
}

#define DNL_F32_SIGN 0x80000000u
#define DNL_F32_INFINITY 0x7F800000u /* which is also the field of the exponent */
#define DNL_F32_NAN 0x7FC00000u

static inline uint32_t dnl_float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float dnl_as_float(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The number in a user's enum. Read as the enum, C++ could assume that it is in range. */
static inline int dnl_enum_number(const void *field, size_t size)
{
    int number;
    if (size == 1) /* as with -fshort-enums */
        return *(const unsigned char *)field;
    memcpy(&number, field, sizeof number);
    return number;
}

/* Fills in `error`, which may be null, and returns false, so that a check can end with
 * `return dnl_fail(...)`. */
DNL_PRINTF(3, 4)
static bool dnl_fail(dnl_error *error, dnl_status status, const char *format, ...)
{
    if (error) {
        va_list values;
        va_start(values, format);
        error->status = status;
        vsnprintf(error->message, sizeof error->message, format, values);
        va_end(values);
    }
    return false;
}

static bool dnl_no_memory(dnl_error *error)
{
    return dnl_fail(error, DNL_NO_MEMORY, "out of memory");
}

/* Checks that a user's enum is from 0 to `last`. */
#define DNL_CHECK_ENUM(field, name, last, error) \
    dnl_check_enum(dnl_enum_number(&(field), sizeof(field)), name, last, error)

static bool dnl_check_enum(int number, const char *name, int last, dnl_error *error)
{
    return (number >= 0 && number <= last) ||
           dnl_fail(error, DNL_INVALID, "%s is the unknown value %d", name, number);
}

static inline void dnl_succeed(dnl_error *error)
{
    if (error) {
        error->status = DNL_OK;
        error->message[0] = '\0';
    }
}

DNNL_LITE_API const char *dnl_status_text(dnl_status status)
{
    static const char *const texts[] = {
        "success",
        "a descriptor or an argument is invalid, or the call does not suit the op",
        "out of memory",
        "the op, the arguments or a live tensor is null",
        "a pointer was given for a tensor that does not take one in this call",
        "an output, the scratch or the workspace overlaps another tensor",
        "the scratch or the workspace is missing or too small",
        "a size is negative, or over the maximum given at creation",
        "another run is using the op's scratch",
        "OpenCL is missing, or reported an error",
    };
    return (unsigned)status < (unsigned)DNL_COUNT(texts) ? texts[status] : "unknown status";
}

#endif

/* ================================================================================================
 * src/base/types.h
 * ============================================================================================= */

/* The element types. */
#ifndef DNL_BASE_TYPES_H
#define DNL_BASE_TYPES_H

/* Back ends without an exact 8-bit multiply hold A in this type. Users never see it. */
#define DNL_S16 ((dnl_type)(DNL_U8 + 1))

/* A store of this type takes an f32 and rounds it to bf16. In a product's kernel, it turns
 * subnormals into zero. It is only for a back end that says `rounds_bf16`. */
#define DNL_ROUNDED_BF16 ((dnl_type)(DNL_U8 + 2))

static const struct {
    const char *name;
    int size;
} dnl_types[] = {{"none", 0},    {"f32", 4},     {"bf16", 2},        {"f16", 2},
                 {"f8_e4m3", 1}, {"f8_e5m2", 1}, {"s32", 4},         {"s8", 1},
                 {"u8", 1},      {"s16", 2},     {"rounded bf16", 2}};

static inline int dnl_type_size(dnl_type type)
{
    return dnl_types[type].size;
}

static inline const char *dnl_type_name(dnl_type type)
{
    return dnl_types[type].name;
}

static inline bool dnl_is_int8(dnl_type type)
{
    return type == DNL_S8 || type == DNL_U8;
}

static inline bool dnl_is_integer(dnl_type type)
{
    return type == DNL_S32 || type == DNL_S16 || dnl_is_int8(type);
}

static inline bool dnl_is_fp8(dnl_type type)
{
    return type == DNL_F8_E4M3 || type == DNL_F8_E5M2;
}

#endif

/* ================================================================================================
 * src/base/memory.h
 * ============================================================================================= */

/* An arena hands out aligned blocks from the user's allocator, and frees them together. */
#ifndef DNL_BASE_MEMORY_H
#define DNL_BASE_MEMORY_H

typedef struct dnl_arena {
    dnl_allocator allocator;
    void *newest; /* each allocation starts with the address of the one before */
    bool failed;  /* sticky: an allocation was refused */
} dnl_arena;

static bool dnl_check_allocator(const dnl_allocator *allocator, dnl_error *error)
{
    if (!allocator->allocate != !allocator->release)
        return dnl_fail(error, DNL_INVALID,
                        "allocator needs both allocate and release, or neither");
    return true;
}

static void *dnl_allocate(const dnl_allocator *allocator, size_t bytes)
{
    return allocator->allocate ? allocator->allocate(allocator->user, bytes) : malloc(bytes);
}

static void dnl_release(const dnl_allocator *allocator, void *memory)
{
    if (!allocator->release)
        free(memory);
    else if (memory)
        allocator->release(allocator->user, memory);
}

/* `alignment` is a power of two. */
static inline char *dnl_align(void *address, size_t alignment)
{
    return (char *)address + ((0 - (uintptr_t)address) & (alignment - 1));
}

static void *dnl_arena_aligned(dnl_arena *arena, int64_t bytes, size_t alignment)
{
    char *block = NULL;
    if ((uint64_t)bytes < SIZE_MAX / 2)
        block = (char *)dnl_allocate(&arena->allocator, sizeof(void *) + alignment + (size_t)bytes);
    if (!block) {
        arena->failed = true;
        return NULL;
    }
    memcpy(block, &arena->newest, sizeof(void *));
    arena->newest = block;
    return dnl_align(block + sizeof(void *), alignment);
}

/* Zeroed, and aligned to a cache line. */
static void *dnl_arena_take(dnl_arena *arena, int64_t bytes)
{
    void *block = dnl_arena_aligned(arena, bytes, DNL_CACHE_LINE);
    return block ? memset(block, 0, (size_t)bytes) : NULL;
}

/* By value, since an arena may live in one of its own blocks. */
static void dnl_arena_free(dnl_arena arena)
{
    while (arena.newest) {
        void *block = arena.newest;
        memcpy(&arena.newest, block, sizeof(void *));
        dnl_release(&arena.allocator, block);
    }
}

#endif

/* ================================================================================================
 * src/base/tensor.h
 * ============================================================================================= */

/* Tensors: making, checking and measuring them. */
#ifndef DNL_BASE_TENSOR_H
#define DNL_BASE_TENSOR_H

/* The most elements in a tensor, or between its ends, so that no offset in bytes overflows. */
#define DNL_MAX_ELEMENTS ((int64_t)1 << (sizeof(void *) == 8 ? 48 : 29))

/* Copies up to DNL_MAX_RANK numbers, and returns how many there were before DNL_END. */
DNL_COLD static int dnl_copy_dims(int64_t *to, const int64_t from[DNL_MAX_RANK + 1])
{
    int count = 0;
    for (; count <= DNL_MAX_RANK && from[count] != DNL_END; count++)
        if (count < DNL_MAX_RANK)
            to[count] = from[count];
    return count;
}

DNNL_LITE_API dnl_tensor dnl_make_tensor(const void *data, bool constant, dnl_type type, int64_t a,
                                         int64_t b, int64_t c, int64_t d, int64_t e, int64_t f,
                                         int64_t g)
{
    int64_t dims[] = {a, b, c, d, e, f, g};
    dnl_tensor tensor = {type, 0, {0}, {0}, data, constant};
    tensor.rank = dnl_copy_dims(tensor.shape, dims);
    return tensor;
}

DNNL_LITE_API dnl_tensor dnl_with_strides(dnl_tensor tensor, int64_t a, int64_t b, int64_t c,
                                          int64_t d, int64_t e, int64_t f, int64_t g)
{
    int64_t dims[] = {a, b, c, d, e, f, g};
    if (dnl_copy_dims(tensor.strides, dims) != tensor.rank)
        tensor.strides[0] = DNL_END; /* for dnl_check_tensor to report */
    return tensor;
}

/* Numbers as text, for messages. */
typedef struct dnl_text {
    char text[DNL_MAX_RANK * 22 + 2];
} dnl_text;

DNL_COLD static dnl_text dnl_list_text(const int64_t *numbers, int count)
{
    dnl_text list = {"["};
    size_t used = 1;
    for (int i = 0; i < count; i++)
        used += (size_t)snprintf(list.text + used, sizeof list.text - used, i ? ", %lld" : "%lld",
                                 (long long)numbers[i]);
    list.text[used] = ']';
    return list;
}

DNL_COLD static dnl_text dnl_shape_text(const dnl_tensor *tensor)
{
    return dnl_list_text(tensor->shape, tensor->rank);
}

static inline bool dnl_is_given(const dnl_tensor *tensor)
{
    return dnl_enum_number(&tensor->type, sizeof tensor->type) != DNL_NO_TYPE ||
           tensor->rank != 0 || tensor->data;
}

/* Checks everything that can be checked about one tensor alone. */
DNL_COLD static bool dnl_check_tensor(const dnl_tensor *t, const char *name, dnl_error *error)
{
    int type = dnl_enum_number(&t->type, sizeof t->type);
    if (type == DNL_NO_TYPE)
        return dnl_fail(error, DNL_INVALID, "%s has no type", name);
    if (type < DNL_F32 || type > DNL_U8)
        return dnl_fail(error, DNL_INVALID, "%s has the unknown type %d", name, type);
    if (t->rank < 0 || t->rank > DNL_MAX_RANK)
        return dnl_fail(error, DNL_INVALID, "%s has rank %d; the limit is %d", name, t->rank,
                        DNL_MAX_RANK);

    double elements = 1, reach = 1, limit = (double)DNL_MAX_ELEMENTS;
    bool empty = false;
    for (int i = 0; i < t->rank; i++) {
        if (t->shape[i] == DNL_END && t->strides[i] == DNL_END)
            return dnl_fail(error, DNL_INVALID,
                            "%s is a slice whose dimension, count or step does not fit its tensor",
                            name);
        if (t->shape[i] < 0)
            return dnl_fail(error, DNL_INVALID, "%s has a negative size: %s", name,
                            dnl_shape_text(t).text);
        if (t->strides[i] == DNL_END)
            return dnl_fail(error, DNL_INVALID, "%s needs %d strides, one for each dimension", name,
                            t->rank);
        empty |= t->shape[i] == 0;
        elements *= (double)dnl_max(t->shape[i], 1);
        reach += (double)dnl_abs(t->strides[i]) * (double)dnl_max(t->shape[i] - 1, 0);
        if (elements > limit)
            return dnl_fail(error, DNL_INVALID, "%s is too large: %s", name,
                            dnl_shape_text(t).text);
    }
    if (reach > limit)
        return dnl_fail(error, DNL_INVALID, "%s has strides that reach too far: %s", name,
                        dnl_list_text(t->strides, t->rank).text);
    if (t->constant && !t->data && !empty)
        return dnl_fail(error, DNL_INVALID, "%s is a constant with null data", name);
    return true;
}

/* The functions from here on take tensors that have passed that check. */

DNL_COLD static int64_t dnl_elements(const dnl_tensor *t)
{
    int64_t elements = 1;
    for (int i = 0; i < t->rank; i++)
        elements *= t->shape[i];
    return elements;
}

/* The same tensor, with the strides of a dense one written out. */
DNL_COLD static dnl_tensor dnl_explicit(dnl_tensor t)
{
    for (int i = 0; i < t.rank; i++)
        if (t.strides[i] != 0)
            return t;
    int64_t stride = 1;
    for (int i = t.rank - 1; i >= 0; i--) {
        t.strides[i] = stride;
        stride *= dnl_max(t.shape[i], 1);
    }
    return t;
}

/* The bytes between neighbours along a dimension, which may be a missing one before the first. It
 * is 0 where the tensor broadcasts. */
static inline int64_t dnl_byte_stride(const dnl_tensor *t, int dim)
{
    return dim < 0 || t->shape[dim] <= 1 ? 0 : t->strides[dim] * dnl_type_size(t->type);
}

/* The bytes that a tensor with explicit strides spans. `start` counts from its first element. */
typedef struct dnl_extent {
    int64_t start, bytes;
} dnl_extent;

DNL_COLD static dnl_extent dnl_extent_of(const dnl_tensor *t)
{
    dnl_extent extent = {0, dnl_type_size(t->type)};
    for (int i = 0; i < t->rank; i++) {
        int64_t reach = dnl_byte_stride(t, i) * (t->shape[i] - 1);
        extent.start += dnl_min(reach, 0);
        extent.bytes += dnl_abs(reach);
    }
    if (dnl_elements(t) == 0)
        extent.start = extent.bytes = 0;
    return extent;
}

/* Whether each dimension steps over everything that those with smaller strides reach. */
DNL_COLD static bool dnl_has_distinct_elements(const dnl_tensor *t)
{
    for (int i = 0; i < t->rank && dnl_elements(t) > 0; i++) {
        int64_t stride = dnl_abs(t->strides[i]), reach = 0;
        for (int j = 0; j < t->rank; j++)
            if (j != i && dnl_abs(t->strides[j]) <= stride)
                reach += dnl_abs(t->strides[j]) * (t->shape[j] - 1);
        if (t->shape[i] > 1 && stride <= reach)
            return false;
    }
    return true;
}

DNL_COLD static bool dnl_same_shape(const dnl_tensor *a, const dnl_tensor *b)
{
    return a->rank == b->rank && memcmp(a->shape, b->shape, (size_t)a->rank * sizeof(int64_t)) == 0;
}

/* Dimensions line up from the last, and one of size 1, or a missing one, repeats. */
DNL_COLD static bool dnl_broadcasts_to(const dnl_tensor *t, const dnl_tensor *target)
{
    for (int i = 0; i < t->rank; i++) {
        int dim = i + target->rank - t->rank;
        if (t->shape[i] != 1 && (dim < 0 || t->shape[i] != target->shape[dim]))
            return false;
    }
    return true;
}

/* The public helpers leave a bad tensor as it is, for creation to report. */

DNNL_LITE_API dnl_tensor dnl_transposed(dnl_tensor tensor)
{
    if (!dnl_check_tensor(&tensor, "", NULL) || tensor.rank < 2)
        return tensor;
    dnl_tensor from = dnl_explicit(tensor), to = from;
    for (int i = 1; i <= 2; i++) {
        to.shape[to.rank - i] = from.shape[to.rank - 3 + i];
        to.strides[to.rank - i] = from.strides[to.rank - 3 + i];
    }
    return to;
}

DNNL_LITE_API dnl_tensor dnl_channels_last(dnl_tensor tensor)
{
    if (!dnl_check_tensor(&tensor, "", NULL) || tensor.rank < 2)
        return tensor;
    int64_t stride = dnl_max(tensor.shape[1], 1);
    tensor.strides[1] = 1;
    for (int i = tensor.rank - 1; i >= 2; i--) {
        tensor.strides[i] = stride;
        stride *= dnl_max(tensor.shape[i], 1);
    }
    tensor.strides[0] = stride;
    return tensor;
}

DNNL_LITE_API dnl_tensor dnl_sliced(dnl_tensor tensor, int dimension, int64_t count, int64_t step)
{
    if (!dnl_check_tensor(&tensor, "", NULL))
        return tensor;
    tensor = dnl_explicit(tensor);
    double reach = ((double)count - 1) * dnl_larger((double)step, -(double)step);
    if (dimension < 0 || dimension >= tensor.rank || count < 0 || step == 0 ||
        reach >= (double)tensor.shape[dimension]) {
        tensor.rank = 1;
        tensor.shape[0] = tensor.strides[0] = DNL_END; /* for dnl_check_tensor to report */
        return tensor;
    }
    tensor.shape[dimension] = count;
    tensor.strides[dimension] *= count > 1 ? step : 1;
    return tensor;
}

DNNL_LITE_API size_t dnl_tensor_bytes(dnl_tensor tensor)
{
    if (!dnl_check_tensor(&tensor, "", NULL))
        return 0;
    tensor = dnl_explicit(tensor);
    return (size_t)dnl_extent_of(&tensor).bytes;
}

#endif

/* ================================================================================================
 * src/platform/system.h
 * ============================================================================================= */

/* The system's own headers, in a form that survives strict ISO C.
 *
 * -std=c99 hides everything that is not in old POSIX, and a feature macro comes too late once the
 * user has included a libc header. So what Linux adds is reached through syscall, declared here. */
#ifndef DNL_PLATFORM_SYSTEM_H
#define DNL_PLATFORM_SYSTEM_H

/* windows.h would put thousands of names into the user's file, so the few calls are declared here,
 * with the very types that it gives them. It may then come before us, after us or not at all. */
#if defined(_WIN32)
#if defined(_WIN64)
typedef unsigned long long dnl_ulong_ptr;
#else
typedef unsigned long dnl_ulong_ptr;
#endif
#if defined(__cplusplus)
#define DNL_WINAPI(type) extern "C" __declspec(dllimport) type __stdcall
#else
#define DNL_WINAPI(type) __declspec(dllimport) type __stdcall
#endif
struct _SECURITY_ATTRIBUTES;
union _LARGE_INTEGER;

DNL_WINAPI(void *) GetCurrentProcess(void);
#if DNL_JIT
DNL_WINAPI(void *) VirtualAlloc(void *, dnl_ulong_ptr, unsigned long, unsigned long);
DNL_WINAPI(int) VirtualProtect(void *, dnl_ulong_ptr, unsigned long, unsigned long *);
DNL_WINAPI(int) VirtualFree(void *, dnl_ulong_ptr, unsigned long);
DNL_WINAPI(int) FlushInstructionCache(void *, const void *, dnl_ulong_ptr);
#endif
#ifndef DNNL_LITE_NO_THREADS
DNL_WINAPI(void *) CreateSemaphoreW(struct _SECURITY_ATTRIBUTES *, long, long, const wchar_t *);
DNL_WINAPI(int) ReleaseSemaphore(void *, long, long *);
DNL_WINAPI(unsigned long) WaitForSingleObject(void *, unsigned long);
DNL_WINAPI(int) CloseHandle(void *);
DNL_WINAPI(unsigned long) GetCurrentProcessId(void);
DNL_WINAPI(int) QueryPerformanceCounter(union _LARGE_INTEGER *);
DNL_WINAPI(int) QueryPerformanceFrequency(union _LARGE_INTEGER *);
DNL_WINAPI(int) GetProcessAffinityMask(void *, dnl_ulong_ptr *, dnl_ulong_ptr *);
DNL_WINAPI(unsigned long) GetActiveProcessorCount(unsigned short);
#endif
#endif

#if defined(_MSC_VER)
#include <intrin.h>
#endif

#if defined(__linux__) && DNL_GNU_C
#define DNL_LINUX 1
#include <sys/syscall.h>
/* libc's function under a name of our own, which cannot clash with libc's declaration. */
extern long dnl_syscall(long number, ...) __asm__("syscall");
#else
#define DNL_LINUX 0
#endif

#endif

/* ================================================================================================
 * src/platform/atomic.h
 * ============================================================================================= */

/* Atomic integers, on the compiler's intrinsics, since C99 and MSVC have no stdatomic.h.
 *
 * A store only releases. Everything else is sequentially consistent, so a thread that must write
 * one word and then see another thread's write to a second uses dnl_atomic_exchange. */
#ifndef DNL_PLATFORM_ATOMIC_H
#define DNL_PLATFORM_ATOMIC_H

/* Zeroed memory holds 0. Exchange and add return the value that was there before. Replace stores
 * `value` only if it finds `expected`, and says whether it did. */
typedef struct dnl_atomic {
#if DNL_GNU_C
    int32_t value;
#else
    volatile long value;
#endif
} dnl_atomic;

#if DNL_GNU_C

static inline int32_t dnl_atomic_load(const dnl_atomic *atomic)
{
    return __atomic_load_n(&atomic->value, __ATOMIC_SEQ_CST);
}

static inline void dnl_atomic_store(dnl_atomic *atomic, int32_t value)
{
    __atomic_store_n(&atomic->value, value, __ATOMIC_RELEASE);
}

static inline int32_t dnl_atomic_exchange(dnl_atomic *atomic, int32_t value)
{
    return __atomic_exchange_n(&atomic->value, value, __ATOMIC_SEQ_CST);
}

static inline int32_t dnl_atomic_add(dnl_atomic *atomic, int32_t amount)
{
    return __atomic_fetch_add(&atomic->value, amount, __ATOMIC_SEQ_CST);
}

static inline bool dnl_atomic_replace(dnl_atomic *atomic, int32_t expected, int32_t value)
{
    return __atomic_compare_exchange_n(&atomic->value, &expected, value, false, __ATOMIC_SEQ_CST,
                                       __ATOMIC_SEQ_CST);
}

#elif defined(_MSC_VER)

/* x86 keeps loads and stores in order by itself, so only the compiler needs telling. */
#if defined(_M_ARM64) || defined(_M_ARM64EC)
#define DNL_KEEP_ORDER() __dmb(_ARM64_BARRIER_ISH)
#else
#define DNL_KEEP_ORDER() _ReadWriteBarrier()
#endif

static inline int32_t dnl_atomic_load(const dnl_atomic *atomic)
{
    int32_t value = atomic->value;
    DNL_KEEP_ORDER();
    return value;
}

static inline void dnl_atomic_store(dnl_atomic *atomic, int32_t value)
{
    DNL_KEEP_ORDER();
    atomic->value = value;
}

static inline int32_t dnl_atomic_exchange(dnl_atomic *atomic, int32_t value)
{
    return _InterlockedExchange(&atomic->value, value);
}

static inline int32_t dnl_atomic_add(dnl_atomic *atomic, int32_t amount)
{
    return _InterlockedExchangeAdd(&atomic->value, amount);
}

static inline bool dnl_atomic_replace(dnl_atomic *atomic, int32_t expected, int32_t value)
{
    return _InterlockedCompareExchange(&atomic->value, value, expected) == expected;
}

#else
#error "dnnl_lite needs the atomic intrinsics of gcc, clang or MSVC"
#endif

/* A flag that one thread at a time holds. Nobody waits for one: whoever fails does without. */
static inline bool dnl_try_hold(dnl_atomic *held)
{
    return !dnl_atomic_exchange(held, 1);
}

static inline void dnl_let_go(dnl_atomic *held)
{
    dnl_atomic_store(held, 0);
}

/* For the body of a loop that polls: it leaves the core to its other hardware thread. */
static inline void dnl_pause(void)
{
#if DNL_GNU_C && (defined(__x86_64__) || defined(__i386__))
    __builtin_ia32_pause();
#elif DNL_GNU_C && defined(__aarch64__)
    __asm__ __volatile__("yield");
#elif defined(_MSC_VER) && defined(_M_ARM64)
    __yield();
#elif defined(_MSC_VER)
    _mm_pause();
#endif
}

#endif

/* ================================================================================================
 * src/platform/cpu.h
 * ============================================================================================= */

/* What the processor can do. Reading CPUID is kept apart from making sense of it, so that tests
 * can describe processors that they do not have. */
#ifndef DNL_PLATFORM_CPU_H
#define DNL_PLATFORM_CPU_H

/* Each is set only if the system has enabled its registers too. */
enum {
    DNL_CPU_AVX2 = 1 << 0, /* with FMA and F16C */
    DNL_CPU_AVX_VNNI = 1 << 1,
    DNL_CPU_AVX512 = 1 << 2, /* F, BW, DQ and VL */
    DNL_CPU_AVX512_VNNI = 1 << 3,
    DNL_CPU_AVX512_BF16 = 1 << 4,
    DNL_CPU_AMX = 1 << 5, /* tiles, int8 and bf16 */
    DNL_CPU_AMX_FP16 = 1 << 6
};

typedef enum dnl_permission { DNL_ASK_SYSTEM, DNL_GRANTED, DNL_REFUSED } dnl_permission;

/* The speeds in which the makers' cores differ enough to change a plan. */
typedef struct dnl_speeds {
    double wide_load; /* the cycles that a load of 64 bytes takes up */
    double shuffle;   /* and a shuffle */
    /* Bytes a cycle from L3, read as one stream and as several, and from memory. */
    double one_stream, many_streams, memory;
    int streams; /* that the prefetchers follow at once */
} dnl_speeds;

/* Measured on Ice Lake and Zen 5. */
static const dnl_speeds dnl_intel_speeds = {0.85, 1, 7, 9, 5, 16};
#if DNL_X86_64
static const dnl_speeds dnl_amd_speeds = {0.52, 0.5, 24, 19, 11, 96};
#endif

typedef struct dnl_cpu {
    unsigned features;
    int64_t l1_bytes, l2_bytes;    /* the data caches of one core */
    dnl_permission amx_permission; /* a test's way to answer for the system */
    dnl_speeds speeds;
} dnl_cpu;

/* The cycles to stream so many bytes, if they are too many for L2. Other cores share L3, so its
 * whole size is not counted on. */
static inline double dnl_stream_cycles(const dnl_cpu *cpu, double bytes)
{
    const double l3_share = 20 << 20;
    return bytes / (bytes < l3_share ? cpu->speeds.one_stream : cpu->speeds.memory);
}

/* For a processor that does not say. Blocks that are too small cost less than ones too large. */
static dnl_cpu dnl_default_cpu(void)
{
#if defined(__APPLE__) && defined(__aarch64__)
    dnl_cpu cpu = {0, 64 << 10, 2 << 20, DNL_ASK_SYSTEM, dnl_intel_speeds};
#else
    dnl_cpu cpu = {0, 32 << 10, 512 << 10, DNL_ASK_SYSTEM, dnl_intel_speeds};
#endif
    return cpu;
}

#if DNL_X86_64

typedef struct dnl_leaf {
    uint32_t eax, ebx, ecx, edx;
} dnl_leaf;

/* What the processor reports. A leaf that it lacks is zero. */
typedef struct dnl_cpuid {
    dnl_leaf basic;          /* leaf 1 */
    dnl_leaf extended[2];    /* leaf 7 */
    dnl_leaf caches[4];      /* leaf 4, which Intel fills */
    dnl_leaf amd_l1, amd_l2; /* leaves 0x80000005 and 0x80000006 */
    uint32_t xcr0;           /* the registers that the system saves when it switches threads */
} dnl_cpuid;

enum {
    DNL_OSXSAVE_BIT = 27,     /* of basic.ecx: XCR0 can be read */
    DNL_XCR0_YMM = 0x6,       /* xmm, and the upper halves of ymm */
    DNL_XCR0_ZMM = 0xe0,      /* masks, the upper halves of zmm0-15, and zmm16-31 */
    DNL_XCR0_TILES = 0x60000, /* the tile configuration and the tiles */
    DNL_TILE_DATA_STATE = 18  /* the number of the last of those bits */
};

static bool dnl_bit(uint32_t word, int bit)
{
    return word >> bit & 1;
}

static bool dnl_system_saves(const dnl_cpuid *id, uint32_t registers)
{
    return dnl_bit(id->basic.ecx, DNL_OSXSAVE_BIT) && (id->xcr0 & registers) == registers;
}

/* Each level counts only on top of the one before, since its kernels use both. */
DNL_COLD static unsigned dnl_cpuid_features(const dnl_cpuid *id)
{
    const dnl_leaf *first = &id->extended[0], *second = &id->extended[1];

    bool fma = dnl_bit(id->basic.ecx, 12), avx = dnl_bit(id->basic.ecx, 28);
    bool f16c = dnl_bit(id->basic.ecx, 29), avx2 = dnl_bit(first->ebx, 5);
    if (!(avx && avx2 && fma && f16c && dnl_system_saves(id, DNL_XCR0_YMM)))
        return 0;
    unsigned features = DNL_CPU_AVX2;
    features |= dnl_bit(second->eax, 4) ? DNL_CPU_AVX_VNNI : 0;

    bool f = dnl_bit(first->ebx, 16), dq = dnl_bit(first->ebx, 17);
    bool bw = dnl_bit(first->ebx, 30), vl = dnl_bit(first->ebx, 31);
    if (!(f && dq && bw && vl && dnl_system_saves(id, DNL_XCR0_ZMM)))
        return features;
    features |= DNL_CPU_AVX512;
    features |= dnl_bit(first->ecx, 11) ? DNL_CPU_AVX512_VNNI : 0;
    features |= dnl_bit(second->eax, 5) ? DNL_CPU_AVX512_BF16 : 0;

    bool bf16 = dnl_bit(first->edx, 22), tile = dnl_bit(first->edx, 24);
    bool int8 = dnl_bit(first->edx, 25);
    if (!(tile && bf16 && int8 && dnl_system_saves(id, DNL_XCR0_TILES)))
        return features;
    features |= DNL_CPU_AMX;
    features |= dnl_bit(second->eax, 21) ? DNL_CPU_AMX_FP16 : 0;
    return features;
}

/* The data cache of level 1 or 2, or 0 if none is reported. */
DNL_COLD static int64_t dnl_cpuid_cache_bytes(const dnl_cpuid *id, uint32_t level)
{
    for (int i = 0; i < DNL_COUNT(id->caches); i++) {
        const dnl_leaf *cache = &id->caches[i];
        uint32_t type = cache->eax & 31; /* 1: data, 2: instructions, 3: both */
        if ((type == 1 || type == 3) && (cache->eax >> 5 & 7) == level) {
            int64_t ways = (cache->ebx >> 22) + 1, partitions = (cache->ebx >> 12 & 0x3ff) + 1;
            int64_t line = (cache->ebx & 0xfff) + 1, sets = (cache->ecx & 0xffffff) + 1;
            return ways * partitions * line * sets;
        }
    }
    return (int64_t)(level == 1 ? id->amd_l1.ecx >> 24 : id->amd_l2.ecx >> 16) << 10;
}

/* A hypervisor may make up the caches, so a size that no real core has is ignored. */
static dnl_cpu dnl_cpu_from(const dnl_cpuid *id)
{
    dnl_cpu cpu = dnl_default_cpu();
    int64_t l1 = dnl_cpuid_cache_bytes(id, 1), l2 = dnl_cpuid_cache_bytes(id, 2);
    cpu.features = dnl_cpuid_features(id);
    if (id->amd_l1.ecx)
        cpu.speeds = dnl_amd_speeds;
    if (l1 >= 16 << 10 && l1 <= 128 << 10)
        cpu.l1_bytes = l1;
    if (l2 >= 256 << 10 && l2 <= 4 << 20)
        cpu.l2_bytes = l2;
    return cpu;
}

static dnl_leaf dnl_read_leaf(uint32_t number, uint32_t subleaf)
{
    dnl_leaf leaf;
#if DNL_GNU_C
    __asm__ __volatile__("cpuid"
                         : "=a"(leaf.eax), "=b"(leaf.ebx), "=c"(leaf.ecx), "=d"(leaf.edx)
                         : "a"(number), "c"(subleaf));
#else
    int registers[4];
    __cpuidex(registers, (int)number, (int)subleaf);
    memcpy(&leaf, registers, sizeof leaf);
#endif
    return leaf;
}

static uint32_t dnl_read_xcr0(void)
{
#if DNL_GNU_C
    uint32_t low, high;
    __asm__ __volatile__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
#else
    return (uint32_t)_xgetbv(0);
#endif
}

/* A leaf past the last gives another leaf's values, so each range's limit is read first. */
DNL_COLD static dnl_cpuid dnl_read_cpuid(void)
{
    dnl_cpuid id;
    DNL_CLEAR(id);
    uint32_t last = dnl_read_leaf(0, 0).eax;
    id.basic = dnl_read_leaf(1, 0);
    if (dnl_bit(id.basic.ecx, DNL_OSXSAVE_BIT))
        id.xcr0 = dnl_read_xcr0();
    if (last >= 7)
        id.extended[0] = dnl_read_leaf(7, 0);
    if (id.extended[0].eax >= 1)
        id.extended[1] = dnl_read_leaf(7, 1);
    for (int i = 0; last >= 4 && i < DNL_COUNT(id.caches); i++) {
        id.caches[i] = dnl_read_leaf(4, (uint32_t)i);
        if (!id.caches[i].eax)
            break;
    }
    if (!id.caches[0].eax && dnl_read_leaf(0x80000000, 0).eax >= 0x80000006) {
        id.amd_l1 = dnl_read_leaf(0x80000005, 0);
        id.amd_l2 = dnl_read_leaf(0x80000006, 0);
    }
    return id;
}

#endif

DNL_COLD static dnl_cpu dnl_detect_cpu(void)
{
#if DNL_X86_64
    dnl_cpuid id = dnl_read_cpuid();
    return dnl_cpu_from(&id);
#else
    return dnl_default_cpu();
#endif
}

/* Written once, because in a virtual machine each CPUID costs microseconds. After a first call of
 * dnl_host_cpu, a test may change it to force or hide features. */
static dnl_cpu dnl_host;

DNL_COLD static const dnl_cpu *dnl_host_cpu(void)
{
    enum { DNL_UNKNOWN, DNL_WRITING, DNL_KNOWN };
    static dnl_atomic state;
    if (dnl_atomic_load(&state) == DNL_KNOWN)
        return &dnl_host;

    /* Threads that arrive together all detect, so that none waits for longer than a copy. */
    dnl_cpu cpu = dnl_detect_cpu();
    if (dnl_atomic_replace(&state, DNL_UNKNOWN, DNL_WRITING)) {
        dnl_host = cpu;
        dnl_atomic_store(&state, DNL_KNOWN);
    }
    while (dnl_atomic_load(&state) != DNL_KNOWN)
        dnl_pause();
    return &dnl_host;
}

#if DNL_JIT

/* Linux makes a process ask before it uses the tiles. A grant raises the smallest signal stack that
 * the whole program may use, so call this only for an op that will run on them. */
DNL_MAYBE_UNUSED static bool dnl_request_amx(void)
{
    dnl_permission permission = dnl_host_cpu()->amx_permission;
    if (permission != DNL_ASK_SYSTEM)
        return permission == DNL_GRANTED;
#if DNL_LINUX
    const long request_permission = 0x1023; /* ARCH_REQ_XCOMP_PERM */
    return dnl_syscall(SYS_arch_prctl, request_permission, (long)DNL_TILE_DATA_STATE) == 0;
#else
    return true; /* XCR0 has already said so */
#endif
}

#endif

#endif

/* ================================================================================================
 * src/platform/pages.h
 * ============================================================================================= */

/* Pages from the system: huge ones for large buffers, and executable ones for generated code. */
#ifndef DNL_PLATFORM_PAGES_H
#define DNL_PLATFORM_PAGES_H

/* ---- Buffers --------------------------------------------------------------------------------- */

enum { DNL_HUGE_PAGE = 2 << 20 };

/* A hint, best given before the memory is first touched, that spares TLB misses. It covers the
 * aligned huge pages that lie wholly inside the block. */
static void dnl_advise_huge_pages(void *start, size_t bytes)
{
#if DNL_LINUX
    const long huge = 14; /* MADV_HUGEPAGE */
    uintptr_t first = ((uintptr_t)start + DNL_HUGE_PAGE - 1) / DNL_HUGE_PAGE * DNL_HUGE_PAGE;
    uintptr_t end = ((uintptr_t)start + bytes) / DNL_HUGE_PAGE * DNL_HUGE_PAGE;
    if (first < end)
        dnl_syscall(SYS_madvise, first, end - first, huge);
#else
    (void)start;
    (void)bytes;
#endif
}

/* Zeroed, which also touches its pages, so that no run has to. A large buffer of our own goes on
 * huge pages: it then misses the TLB less, and spreads evenly over L2's sets. */
static char *dnl_take_buffer(dnl_arena *arena, int64_t bytes)
{
    if (arena->allocator.allocate || bytes < DNL_HUGE_PAGE / 2)
        return (char *)dnl_arena_take(arena, bytes);
    int64_t whole = dnl_round_up(bytes, DNL_HUGE_PAGE);
    char *buffer = (char *)dnl_arena_aligned(arena, whole, DNL_HUGE_PAGE);
    if (!buffer)
        return NULL;
    dnl_advise_huge_pages(buffer, (size_t)whole);
    return (char *)memset(buffer, 0, (size_t)bytes);
}

/* ---- Code ------------------------------------------------------------------------------------ */

typedef struct dnl_pages {
    void *start;
    size_t bytes;
} dnl_pages;

#if DNL_JIT

#if defined(_WIN32)

enum {
    DNL_MEM_COMMIT = 0x1000,
    DNL_MEM_RESERVE = 0x2000,
    DNL_MEM_RELEASE = 0x8000,
    DNL_PAGE_READWRITE = 0x04,
    DNL_PAGE_EXECUTE_READ = 0x20
};

static void *dnl_map_writable(size_t bytes)
{
    return VirtualAlloc(NULL, bytes, DNL_MEM_RESERVE | DNL_MEM_COMMIT, DNL_PAGE_READWRITE);
}

static bool dnl_make_executable(void *start, size_t bytes)
{
    unsigned long before;
    return VirtualProtect(start, bytes, DNL_PAGE_EXECUTE_READ, &before) &&
           FlushInstructionCache(GetCurrentProcess(), start, bytes);
}

static void dnl_unmap(void *start, size_t bytes)
{
    (void)bytes;
    VirtualFree(start, 0, DNL_MEM_RELEASE);
}

#else

#include <sys/mman.h>

/* Strict C hides these names, but their values are part of each system's ABI. Populating the pages
 * in the same call is quicker than a fault for each. */
#if defined(__linux__)
#define DNL_MAP_FLAGS (0x20 | 0x8000) /* MAP_ANONYMOUS | MAP_POPULATE */
#elif defined(__APPLE__)
/* Without MAP_JIT, the hardened runtime grants the pages and kills the process that runs them. With
 * it, a process that lacks the entitlement is refused here. */
#define DNL_MAP_FLAGS (0x1000 | 0x800) /* MAP_ANON | MAP_JIT */
#elif defined(MAP_ANON)
#define DNL_MAP_FLAGS MAP_ANON
#else
#define DNL_MAP_FLAGS 0x1000 /* MAP_ANON on the BSDs */
#endif

static void *dnl_map_writable(size_t bytes)
{
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | DNL_MAP_FLAGS, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

static bool dnl_make_executable(void *start, size_t bytes)
{
    return mprotect(start, bytes, PROT_READ | PROT_EXEC) == 0;
}

static void dnl_unmap(void *start, size_t bytes)
{
    munmap(start, bytes);
}

#endif

/* Leaves `pages` zeroed, and accepts them so. */
static void dnl_pages_destroy(dnl_pages *pages)
{
    if (pages->start)
        dnl_unmap(pages->start, pages->bytes);
    DNL_CLEAR(*pages);
}

/* Makes an executable copy of `code`. The pages are writable first and executable afterwards, never
 * both. If the system refuses, it returns false and leaves `pages` zeroed. */
static bool dnl_pages_create(dnl_pages *pages, const void *code, size_t bytes)
{
    pages->start = dnl_map_writable(bytes);
    pages->bytes = bytes;
    if (pages->start) {
        memcpy(pages->start, code, bytes);
        if (dnl_make_executable(pages->start, bytes))
            return true;
    }
    dnl_pages_destroy(pages);
    return false;
}

#else

static void dnl_pages_destroy(dnl_pages *pages)
{
    (void)pages;
}

#endif

#endif

/* ================================================================================================
 * src/platform/float_mode.h
 * ============================================================================================= */

/* A thread's floating-point mode: how it rounds, whether it flushes subnormals, and what traps. */
#ifndef DNL_PLATFORM_FLOAT_MODE_H
#define DNL_PLATFORM_FLOAT_MODE_H

/* Only control bits, so that equal modes compare equal whatever exceptions a thread has seen. It is
 * always 0 where there is just one mode, as in WebAssembly. */
typedef uint32_t dnl_float_mode;

#if DNL_X86_64 || defined(__SSE__) || defined(_M_IX86)

enum { DNL_MXCSR_FLAGS = 0x3f };

static inline uint32_t dnl_read_mxcsr(void)
{
#if DNL_GNU_C
    uint32_t mxcsr;
    __asm__ __volatile__("stmxcsr %0" : "=m"(mxcsr));
    return mxcsr;
#else
    return _mm_getcsr();
#endif
}

static inline dnl_float_mode dnl_get_float_mode(void)
{
    return dnl_read_mxcsr() & ~(uint32_t)DNL_MXCSR_FLAGS;
}

static inline void dnl_set_float_mode(dnl_float_mode mode)
{
    uint32_t mxcsr = mode | (dnl_read_mxcsr() & DNL_MXCSR_FLAGS);
#if DNL_GNU_C
    __asm__ __volatile__("ldmxcsr %0" : : "m"(mxcsr) : "memory");
#else
    _mm_setcsr(mxcsr);
#endif
}

#elif defined(__aarch64__) || defined(_M_ARM64)

enum { DNL_FPCR = 0x5a20 }; /* the register's number, for MSVC */

static inline dnl_float_mode dnl_get_float_mode(void)
{
#if DNL_GNU_C
    uint64_t fpcr;
    __asm__ __volatile__("mrs %0, fpcr" : "=r"(fpcr));
    return (dnl_float_mode)fpcr;
#else
    return (dnl_float_mode)_ReadStatusReg(DNL_FPCR);
#endif
}

static inline void dnl_set_float_mode(dnl_float_mode mode)
{
#if DNL_GNU_C
    __asm__ __volatile__("msr fpcr, %0" : : "r"((uint64_t)mode) : "memory");
#else
    _WriteStatusReg(DNL_FPCR, mode);
#endif
}

#else

static inline dnl_float_mode dnl_get_float_mode(void)
{
    return 0;
}

static inline void dnl_set_float_mode(dnl_float_mode mode)
{
    (void)mode;
}

#endif

#endif

/* ================================================================================================
 * src/platform/parallel.h
 * ============================================================================================= */

/* Parallel for: the one way to use threads. It spreads many tasks over an executor's few jobs.
 *
 * Each job owns a range of the tasks and works through it from the front, so a thread tends to meet
 * the same data run after run. Then it steals from the backs of the other ranges, so a slow core or
 * a job that starts late holds nobody up:
 *
 *     | job 0 -->     <-- thieves | job 1 -->     <-- thieves | ...
 *
 * Owner and thieves alike first draw a ticket from the range. There are as many tickets as tasks,
 * so the two ends never cross, and nobody waits. */
#ifndef DNL_PLATFORM_PARALLEL_H
#define DNL_PLATFORM_PARALLEL_H

/* No two tasks that run at once have the same `worker`, so it can pick a slot of scratch. */
typedef void dnl_task(void *context, int64_t task, int worker);

enum { DNL_MAX_WORKERS = 64 };

typedef struct dnl_task_range {
    dnl_atomic tickets;
    dnl_atomic end; /* one past the last task that is not stolen */
    char apart[DNL_CACHE_LINE - 2 * sizeof(dnl_atomic)];
} dnl_task_range;

typedef struct dnl_parallel_loop {
    dnl_task_range ranges[DNL_MAX_WORKERS];
    dnl_task *task;
    void *context;
    int64_t tasks;
    int workers;
    dnl_float_mode float_mode;
} dnl_parallel_loop;

static int64_t dnl_first_task(const dnl_parallel_loop *loop, int worker)
{
    return dnl_div_up(loop->tasks * worker, loop->workers);
}

/* Looking first leaves a finished range's cache line shared among those who pass by. */
static bool dnl_draw_ticket(dnl_task_range *range)
{
    return dnl_atomic_load(&range->tickets) > 0 && dnl_atomic_add(&range->tickets, -1) > 0;
}

static void dnl_parallel_job(void *context, int worker)
{
    dnl_parallel_loop *loop = (dnl_parallel_loop *)context;
    dnl_float_mode own_mode = dnl_get_float_mode();
    if (own_mode != loop->float_mode)
        dnl_set_float_mode(loop->float_mode);

    for (int64_t next = dnl_first_task(loop, worker); dnl_draw_ticket(&loop->ranges[worker]);)
        loop->task(loop->context, next++, worker);

    for (int i = 1; i < loop->workers; i++) {
        dnl_task_range *other = &loop->ranges[(worker + i) % loop->workers];
        while (dnl_draw_ticket(other))
            loop->task(loop->context, dnl_atomic_add(&other->end, -1) - 1, worker);
    }

    if (own_mode != loop->float_mode)
        dnl_set_float_mode(own_mode);
}

static void dnl_run_jobs(const dnl_executor *executor, int workers, int64_t tasks, dnl_task *task,
                         void *context)
{
    dnl_parallel_loop loop;
    loop.task = task;
    loop.context = context;
    loop.tasks = tasks;
    loop.workers = workers;
    loop.float_mode = dnl_get_float_mode();
    int64_t first = 0;
    for (int i = 0; i < workers; i++) {
        int64_t end = dnl_first_task(&loop, i + 1);
        dnl_atomic_store(&loop.ranges[i].tickets, (int32_t)(end - first));
        dnl_atomic_store(&loop.ranges[i].end, (int32_t)end);
        first = end;
    }
    executor->parallel_for(executor->user, workers, dnl_parallel_job, &loop);
}

/* Calls task(context, i, worker) once for each i below `tasks`, which is less than 2^31. `workers`
 * is from 1 to DNL_MAX_WORKERS, and no more than the executor has. */
static void dnl_parallel_for(const dnl_executor *executor, int workers, int64_t tasks,
                             dnl_task *task, void *context)
{
    if (workers > 1 && tasks > 1) {
        dnl_run_jobs(executor, workers, tasks, task, context);
        return;
    }
    for (int64_t i = 0; i < tasks; i++)
        task(context, i, 0);
}

#endif

/* ================================================================================================
 * src/platform/threads.h
 * ============================================================================================= */

/* Threads, and a way for one to sleep until another wakes it, on POSIX and on Windows. */
#ifndef DNL_PLATFORM_THREADS_H
#define DNL_PLATFORM_THREADS_H

#ifndef DNNL_LITE_NO_THREADS

#if defined(_WIN32)
#include <process.h>
#else
#include <pthread.h>
#include <sys/time.h>
#include <unistd.h>
#endif

typedef struct dnl_thread {
    void (*body)(void *argument);
    void *argument;
#if defined(_WIN32)
    void *handle;
#else
    pthread_t handle;
#endif
} dnl_thread;

/* A semaphore: each post lets one wait return, whichever comes first. */
#if defined(_WIN32)
typedef void *dnl_semaphore;
#else
typedef struct dnl_semaphore { /* macOS has no unnamed sem_t */
    pthread_mutex_t mutex;
    pthread_cond_t posted;
    int count;
} dnl_semaphore;
#endif

#if defined(_WIN32)

#define DNL_FOREVER 0xFFFFFFFF

static unsigned __stdcall dnl_thread_entry(void *self)
{
    dnl_thread *thread = (dnl_thread *)self;
    thread->body(thread->argument);
    return 0;
}

static bool dnl_thread_start(dnl_thread *thread)
{
    thread->handle = (void *)_beginthreadex(NULL, 0, dnl_thread_entry, thread, 0, NULL);
    return thread->handle != NULL;
}

static void dnl_thread_join(dnl_thread *thread)
{
    WaitForSingleObject(thread->handle, DNL_FOREVER);
    CloseHandle(thread->handle);
}

static bool dnl_semaphore_create(dnl_semaphore *semaphore)
{
    *semaphore = CreateSemaphoreW(NULL, 0, INT32_MAX, NULL);
    return *semaphore != NULL;
}

static void dnl_semaphore_destroy(dnl_semaphore *semaphore)
{
    CloseHandle(*semaphore);
}

static void dnl_semaphore_post(dnl_semaphore *semaphore)
{
    ReleaseSemaphore(*semaphore, 1, NULL);
}

static void dnl_semaphore_wait(dnl_semaphore *semaphore)
{
    WaitForSingleObject(*semaphore, DNL_FOREVER);
}

static int64_t dnl_process_id(void)
{
    return GetCurrentProcessId();
}

static uint64_t dnl_microseconds(void)
{
    int64_t ticks, per_second;
    QueryPerformanceCounter((union _LARGE_INTEGER *)&ticks);
    QueryPerformanceFrequency((union _LARGE_INTEGER *)&per_second);
    return (uint64_t)((double)ticks * 1e6 / (double)per_second);
}

#else

static void *dnl_thread_entry(void *self)
{
    dnl_thread *thread = (dnl_thread *)self;
    thread->body(thread->argument);
    return NULL;
}

static bool dnl_thread_start(dnl_thread *thread)
{
    return pthread_create(&thread->handle, NULL, dnl_thread_entry, thread) == 0;
}

static void dnl_thread_join(dnl_thread *thread)
{
    pthread_join(thread->handle, NULL);
}

static bool dnl_semaphore_create(dnl_semaphore *semaphore)
{
    semaphore->count = 0;
    if (pthread_mutex_init(&semaphore->mutex, NULL) != 0)
        return false;
    if (pthread_cond_init(&semaphore->posted, NULL) == 0)
        return true;
    pthread_mutex_destroy(&semaphore->mutex);
    return false;
}

static void dnl_semaphore_destroy(dnl_semaphore *semaphore)
{
    pthread_cond_destroy(&semaphore->posted);
    pthread_mutex_destroy(&semaphore->mutex);
}

static void dnl_semaphore_post(dnl_semaphore *semaphore)
{
    pthread_mutex_lock(&semaphore->mutex);
    semaphore->count++;
    pthread_mutex_unlock(&semaphore->mutex);
    pthread_cond_signal(&semaphore->posted);
}

static void dnl_semaphore_wait(dnl_semaphore *semaphore)
{
    pthread_mutex_lock(&semaphore->mutex);
    while (semaphore->count == 0)
        pthread_cond_wait(&semaphore->posted, &semaphore->mutex);
    semaphore->count--;
    pthread_mutex_unlock(&semaphore->mutex);
}

static int64_t dnl_process_id(void)
{
    return getpid();
}

/* Strict C hides the monotonic clock. This one may jump, which only cuts a spin short. */
static uint64_t dnl_microseconds(void)
{
    struct timeval now;
    gettimeofday(&now, NULL);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_usec;
}

#endif

/* The CPUs that this process may run on. */
DNL_COLD static int dnl_usable_cpus(void)
{
    int count = 0;
#if defined(_WIN32)
    dnl_ulong_ptr mask, system_mask;
    if (GetProcessAffinityMask(GetCurrentProcess(), &mask, &system_mask))
        for (; mask; mask &= mask - 1)
            count++;
    if (count == 0) /* the process spans processor groups */
        count = (int)GetActiveProcessorCount(0);
#else
#if DNL_LINUX
    unsigned long mask[8192 / 8 / sizeof(long)] = {0}; /* the most CPUs that Linux supports */
    if (dnl_syscall(SYS_sched_getaffinity, 0L, sizeof mask, mask) > 0)
        for (int i = 0; i < DNL_COUNT(mask); i++)
            for (; mask[i]; mask[i] &= mask[i] - 1)
                count++;
#endif
#if defined(_SC_NPROCESSORS_ONLN)
    if (count == 0)
        count = (int)sysconf(_SC_NPROCESSORS_ONLN);
#endif
#endif
    return count > 0 ? count : 1;
}

#endif

#endif

/* ================================================================================================
 * src/platform/pool.h
 * ============================================================================================= */

/* The built-in executor: a pool of threads that spin briefly, then sleep.
 *
 * The caller runs job 0, and offers job i to worker i through a mailbox of one cache line:
 *
 *     IDLE --caller offers--> OFFERED --worker claims--> RUNNING --worker finishes--> IDLE
 *                                `------caller takes it back--------------------------^
 *
 * When its own job is done, the caller takes back and runs every job that is still on offer. So it
 * waits only for work that has begun, never for a thread to wake. That also serves the child of a
 * fork, which has the pool but none of its threads. */
#ifndef DNL_PLATFORM_POOL_H
#define DNL_PLATFORM_POOL_H

#ifndef DNNL_LITE_NO_THREADS

enum {
    /* Long enough to bridge the gaps between a model's layers, since a wake costs the caller
     * microseconds and the worker tens of them; short enough not to show in a frame. */
    DNL_SPIN_MICROSECONDS = 150,
    DNL_POLLS_PER_CLOCK = 64 /* a look at the clock costs about as much as one poll */
};

typedef enum dnl_mail { DNL_MAIL_IDLE, DNL_MAIL_OFFERED, DNL_MAIL_RUNNING, DNL_MAIL_QUIT } dnl_mail;

/* One thread of the pool. Seat 0 is the caller's, who uses it only to sleep. */
typedef struct dnl_seat {
    dnl_atomic mail;
    dnl_atomic asleep; /* whoever else clears this owes the semaphore a post */
    dnl_job *job;
    void *context;
    dnl_pool *pool;
    int index;
    dnl_semaphore alarm;
    dnl_thread thread;
} dnl_seat;

struct dnl_pool {
    dnl_seat *seats[DNL_MAX_WORKERS];
    int threads;
    uint64_t spin_microseconds;
    int64_t process;
    dnl_arena arena;
    dnl_atomic *taken; /* on a line of its own, since workers read the rest */
};

/* In the child of a fork the threads are gone, and may have left their locks held. */
static bool dnl_pool_was_forked(const dnl_pool *pool)
{
    return pool->process != dnl_process_id();
}

/* Call it after changing, by an exchange, the mail that the sleeper waits on. The sleeper sets
 * `asleep` before its last look at the mail, so at least one of the two sees the other's write. */
static void dnl_wake(dnl_seat *sleeper)
{
    if (dnl_atomic_load(&sleeper->asleep) && dnl_atomic_exchange(&sleeper->asleep, 0) &&
        !dnl_pool_was_forked(sleeper->pool))
        dnl_semaphore_post(&sleeper->alarm);
}

/* Returns whether the mail changed in the time allowed. */
static bool dnl_spin_while(const dnl_atomic *mail, dnl_mail state, uint64_t microseconds)
{
    uint64_t start = 0;
    for (bool first = true;; first = false) {
        for (int i = 0; i < DNL_POLLS_PER_CLOCK; i++) {
            if (dnl_atomic_load(mail) != (int32_t)state)
                return true;
            dnl_pause();
        }
        uint64_t now = dnl_microseconds();
        start = first ? now : start;
        if (now - start >= microseconds)
            return false;
    }
}

/* A worker that wakes to find its job taken back spins anew, and so is ready for the next. */
static void dnl_wait_while(dnl_seat *self, const dnl_atomic *mail, dnl_mail state)
{
    while (!dnl_spin_while(mail, state, self->pool->spin_microseconds)) {
        dnl_atomic_exchange(&self->asleep, 1);
        if (dnl_atomic_load(mail) == (int32_t)state || !dnl_atomic_exchange(&self->asleep, 0))
            dnl_semaphore_wait(&self->alarm);
    }
}

static void dnl_pool_work(void *argument)
{
    dnl_seat *self = (dnl_seat *)argument;
    for (;;) {
        dnl_wait_while(self, &self->mail, DNL_MAIL_IDLE);
        if (dnl_atomic_replace(&self->mail, DNL_MAIL_OFFERED, DNL_MAIL_RUNNING)) {
            self->job(self->context, self->index);
            dnl_atomic_exchange(&self->mail, DNL_MAIL_IDLE);
            dnl_wake(self->pool->seats[0]);
        } else if (dnl_atomic_load(&self->mail) == DNL_MAIL_QUIT) {
            return;
        }
    }
}

static void dnl_offer(dnl_seat *seat, dnl_job *job, void *context)
{
    seat->job = job;
    seat->context = context;
    dnl_atomic_exchange(&seat->mail, DNL_MAIL_OFFERED);
    dnl_wake(seat);
}

/* Looking first leaves a busy worker its cache line. */
static bool dnl_take_back(dnl_seat *seat)
{
    return dnl_atomic_load(&seat->mail) == DNL_MAIL_OFFERED &&
           dnl_atomic_replace(&seat->mail, DNL_MAIL_OFFERED, DNL_MAIL_IDLE);
}

static void dnl_pool_parallel_for(void *user, int count, dnl_job *job, void *context)
{
    dnl_pool *pool = (dnl_pool *)user;
    if (count < 2 || !dnl_try_hold(pool->taken)) {
        for (int i = 0; i < count; i++)
            job(context, i);
        return;
    }

    int seated = count < pool->threads ? count : pool->threads;
    for (int i = 1; i < seated; i++)
        dnl_offer(pool->seats[i], job, context);
    job(context, 0);
    for (int i = 1; i < count; i++)
        if (i >= seated || dnl_take_back(pool->seats[i]))
            job(context, i);
    for (int i = 1; i < seated; i++)
        dnl_wait_while(pool->seats[0], &pool->seats[i]->mail, DNL_MAIL_RUNNING);
    dnl_let_go(pool->taken);
}

DNL_COLD static bool dnl_pool_add_seat(dnl_pool *pool, dnl_error *error)
{
    dnl_seat *seat = (dnl_seat *)dnl_arena_take(&pool->arena, sizeof *seat);
    if (!seat || !dnl_semaphore_create(&seat->alarm))
        return dnl_fail(error, DNL_NO_MEMORY, "pool: out of memory");
    seat->pool = pool;
    seat->index = pool->threads;
    seat->thread.body = dnl_pool_work;
    seat->thread.argument = seat;
    if (seat->index > 0 && !dnl_thread_start(&seat->thread)) {
        dnl_semaphore_destroy(&seat->alarm);
        return dnl_fail(error, DNL_NO_MEMORY, "pool: the system refused to start worker thread %d",
                        seat->index);
    }
    pool->seats[pool->threads++] = seat;
    return true;
}

DNNL_LITE_API dnl_pool *dnl_pool_create(int threads, const dnl_allocator *allocator,
                                        dnl_error *error)
{
    dnl_arena arena;
    DNL_CLEAR(arena);
    if (allocator)
        arena.allocator = *allocator;
    if (!dnl_check_allocator(&arena.allocator, error))
        return NULL;
    if (threads < 0) {
        dnl_fail(error, DNL_INVALID, "pool: threads is %d, and cannot be negative", threads);
        return NULL;
    }

    dnl_pool *pool = (dnl_pool *)dnl_arena_take(&arena, sizeof *pool);
    dnl_atomic *taken = (dnl_atomic *)dnl_arena_take(&arena, DNL_CACHE_LINE);
    if (arena.failed) {
        dnl_arena_free(arena);
        dnl_fail(error, DNL_NO_MEMORY, "pool: out of memory");
        return NULL;
    }

    int cpus = dnl_usable_cpus();
    threads = (int)dnl_min(threads ? threads : cpus, DNL_MAX_WORKERS);
    pool->arena = arena;
    pool->taken = taken;
    pool->process = dnl_process_id();
    /* With more threads than CPUs, one that spins keeps another from its work. */
    pool->spin_microseconds = threads <= cpus ? DNL_SPIN_MICROSECONDS : 0;
    while (pool->threads < threads) {
        if (!dnl_pool_add_seat(pool, error)) {
            dnl_pool_destroy(pool);
            return NULL;
        }
    }
    dnl_succeed(error);
    return pool;
}

/* A null pool gives the executor that runs on the calling thread. */
DNNL_LITE_API dnl_executor dnl_pool_executor(dnl_pool *pool)
{
    dnl_executor executor = {0, NULL, NULL};
    if (pool) {
        executor.workers = pool->threads;
        executor.parallel_for = dnl_pool_parallel_for;
        executor.user = pool;
    }
    return executor;
}

DNNL_LITE_API void dnl_pool_destroy(dnl_pool *pool)
{
    if (!pool)
        return;
    if (!dnl_pool_was_forked(pool)) {
        for (int i = 1; i < pool->threads; i++) {
            dnl_atomic_exchange(&pool->seats[i]->mail, DNL_MAIL_QUIT);
            dnl_wake(pool->seats[i]);
        }
        for (int i = 1; i < pool->threads; i++)
            dnl_thread_join(&pool->seats[i]->thread);
        for (int i = 0; i < pool->threads; i++)
            dnl_semaphore_destroy(&pool->seats[i]->alarm);
    }
    dnl_arena_free(pool->arena);
}

#endif

#endif

/* ================================================================================================
 * src/lanes/program.h
 * ============================================================================================= */

/* Lane programs: the one way to say elementwise math.
 *
 * A program is a straight line of steps on 32-bit lanes. Each step makes one value, named by its
 * index, from earlier values. A C function such as dnl_lane_tanh appends steps, and a back end runs
 * the finished program on every element of a tile. */
#ifndef DNL_LANES_PROGRAM_H
#define DNL_LANES_PROGRAM_H

typedef enum dnl_lane_op {
    DNL_LANE_INPUT,    /* the kernel's own result for this element: the sum, in a product */
    DNL_LANE_CONSTANT, /* the bits in imm */
    /* Memory, at this element of the operand `slot`, plus imm bytes. A load of s8 or s16 extends
     * the sign, and of other narrow types adds zeros; a store keeps the low bytes. Neither
     * converts. */
    DNL_LANE_LOAD,
    DNL_LANE_STORE,

    /* Floats, rounded in the thread's mode. */
    DNL_LANE_ADD,
    DNL_LANE_SUB,
    DNL_LANE_MUL,
    DNL_LANE_DIV,
    DNL_LANE_MIN,  /* a < b ? a : b, so b if either is NaN */
    DNL_LANE_MAX,  /* a > b ? a : b, likewise */
    DNL_LANE_FMA,  /* a * b + c, with an exact product */
    DNL_LANE_FNMA, /* c - a * b, likewise */
    DNL_LANE_SQRT,
    DNL_LANE_ROUND,  /* to a whole number, nearest even in any mode */
    DNL_LANE_SELECT, /* a compared with b by imm, a dnl_comparison, ? c : d */

    /* Bits and wrapping integers. */
    DNL_LANE_AND,
    DNL_LANE_OR,
    DNL_LANE_XOR,
    DNL_LANE_IADD,
    DNL_LANE_ISUB,
    DNL_LANE_IMUL,
    DNL_LANE_IMIN, /* signed */
    DNL_LANE_IMAX,
    DNL_LANE_SHL, /* by imm bits */
    DNL_LANE_SHR, /* bringing in zeros */
    DNL_LANE_SAR, /* bringing in the sign */

    /* Conversions. */
    DNL_LANE_TO_INT,   /* toward zero; INT32_MIN for NaN and what is out of range */
    DNL_LANE_TO_FLOAT, /* from s32 */
    DNL_LANE_FROM_F16, /* from the low 16 bits, the others being zero; exact in any mode */
    DNL_LANE_TO_F16    /* into the low 16 bits, nearest even in any mode */
} dnl_lane_op;

/* Only DNL_IF_NE holds when a side is NaN. */
typedef enum dnl_comparison { DNL_IF_EQ, DNL_IF_NE, DNL_IF_LT, DNL_IF_LE } dnl_comparison;

typedef int dnl_value; /* the index of the step that makes it */

enum {
    DNL_NO_VALUE = -1,
    DNL_MAX_STEPS = 1024 /* room for DNL_MAX_POST of the longest post-op, and the conversions */
};

typedef struct dnl_step {
    uint8_t op;    /* a dnl_lane_op */
    uint8_t type;  /* of a load or store: a dnl_type */
    uint8_t slot;  /* of a load or store */
    int16_t in[4]; /* a, b, c and d, or DNL_NO_VALUE */
    int64_t imm;
} dnl_step;

typedef struct dnl_program {
    dnl_step *steps;
    int count, capacity;
    bool overflow; /* sticky: a step did not fit, and back ends will fail as if out of memory */
} dnl_program;

static dnl_program dnl_program_in(dnl_step *steps, int capacity)
{
    dnl_program program = {steps, 0, capacity, false};
    return program;
}

DNL_COLD static dnl_value dnl_lane_step(dnl_program *p, dnl_lane_op op, dnl_value a, dnl_value b,
                                        dnl_value c, dnl_value d, int64_t imm)
{
    if (p->count == p->capacity) {
        p->overflow = true;
        return 0;
    }
    dnl_step step = {(uint8_t)op, 0, 0, {(int16_t)a, (int16_t)b, (int16_t)c, (int16_t)d}, imm};
    p->steps[p->count] = step;
    return p->count++;
}

DNL_COLD static dnl_value dnl_lane_leaf(dnl_program *p, dnl_lane_op op, int64_t imm)
{
    return dnl_lane_step(p, op, DNL_NO_VALUE, DNL_NO_VALUE, DNL_NO_VALUE, DNL_NO_VALUE, imm);
}

static dnl_value dnl_lane_input(dnl_program *p)
{
    return dnl_lane_leaf(p, DNL_LANE_INPUT, 0);
}

DNL_COLD static dnl_value dnl_lane_bits(dnl_program *p, uint32_t bits)
{
    return dnl_lane_leaf(p, DNL_LANE_CONSTANT, bits);
}

DNL_COLD static dnl_value dnl_lane_float(dnl_program *p, float value)
{
    return dnl_lane_bits(p, dnl_float_bits(value));
}

DNL_COLD static dnl_value dnl_lane_unary(dnl_program *p, dnl_lane_op op, dnl_value a)
{
    return dnl_lane_step(p, op, a, DNL_NO_VALUE, DNL_NO_VALUE, DNL_NO_VALUE, 0);
}

DNL_COLD static dnl_value dnl_lane_binary(dnl_program *p, dnl_lane_op op, dnl_value a, dnl_value b)
{
    return dnl_lane_step(p, op, a, b, DNL_NO_VALUE, DNL_NO_VALUE, 0);
}

DNL_COLD static dnl_value dnl_lane_shift(dnl_program *p, dnl_lane_op op, dnl_value a, int bits)
{
    return dnl_lane_step(p, op, a, DNL_NO_VALUE, DNL_NO_VALUE, DNL_NO_VALUE, bits);
}

DNL_COLD static dnl_value dnl_lane_add(dnl_program *p, dnl_value a, dnl_value b)
{
    return dnl_lane_binary(p, DNL_LANE_ADD, a, b);
}

DNL_COLD static dnl_value dnl_lane_sub(dnl_program *p, dnl_value a, dnl_value b)
{
    return dnl_lane_binary(p, DNL_LANE_SUB, a, b);
}

DNL_COLD static dnl_value dnl_lane_mul(dnl_program *p, dnl_value a, dnl_value b)
{
    return dnl_lane_binary(p, DNL_LANE_MUL, a, b);
}

static dnl_value dnl_lane_div(dnl_program *p, dnl_value a, dnl_value b)
{
    return dnl_lane_binary(p, DNL_LANE_DIV, a, b);
}

DNL_COLD static dnl_value dnl_lane_fma(dnl_program *p, dnl_value a, dnl_value b, dnl_value c)
{
    return dnl_lane_step(p, DNL_LANE_FMA, a, b, c, DNL_NO_VALUE, 0);
}

static dnl_value dnl_lane_fnma(dnl_program *p, dnl_value a, dnl_value b, dnl_value c)
{
    return dnl_lane_step(p, DNL_LANE_FNMA, a, b, c, DNL_NO_VALUE, 0);
}

DNL_COLD static dnl_value dnl_lane_select(dnl_program *p, dnl_value a, dnl_comparison test,
                                          dnl_value b, dnl_value then, dnl_value otherwise)
{
    return dnl_lane_step(p, DNL_LANE_SELECT, a, b, then, otherwise, test);
}

/* Where a load or store goes: each element of the operand `slot`, moved by `offset` bytes. */
typedef struct dnl_place {
    int slot;
    dnl_type type;
    int64_t offset;
} dnl_place;

static dnl_place dnl_place_of(int slot, dnl_type type)
{
    dnl_place place = {slot, type, 0};
    return place;
}

DNL_COLD static dnl_value dnl_lane_access(dnl_program *p, dnl_lane_op op, dnl_place place,
                                          dnl_value a)
{
    dnl_value v = dnl_lane_step(p, op, a, DNL_NO_VALUE, DNL_NO_VALUE, DNL_NO_VALUE, place.offset);
    p->steps[v].slot = (uint8_t)place.slot;
    p->steps[v].type = (uint8_t)place.type;
    return v;
}

DNL_COLD static dnl_value dnl_lane_load(dnl_program *p, dnl_place place)
{
    return dnl_lane_access(p, DNL_LANE_LOAD, place, DNL_NO_VALUE);
}

DNL_COLD static void dnl_lane_store(dnl_program *p, dnl_place place, dnl_value value)
{
    dnl_lane_access(p, DNL_LANE_STORE, place, value);
}

/* Floats in memory, `step` bytes apart. */
typedef struct dnl_series {
    int slot;
    int64_t offset, step;
} dnl_series;

DNL_COLD static dnl_value dnl_load_item(dnl_program *p, dnl_series series, int index)
{
    dnl_place place = {series.slot, DNL_F32, series.offset + index * series.step};
    return dnl_lane_load(p, place);
}

DNL_COLD static void dnl_store_item(dnl_program *p, dnl_series series, int index, dnl_value x)
{
    dnl_place place = {series.slot, DNL_F32, series.offset + index * series.step};
    dnl_lane_store(p, place, x);
}

/* For each value, the last step that reads it, or its own index if none does. */
static void dnl_program_last_uses(const dnl_program *p, int16_t *last_use)
{
    for (int i = 0; i < p->count; i++) {
        last_use[i] = (int16_t)i;
        for (int j = 0; j < 4 && p->steps[i].in[j] != DNL_NO_VALUE; j++)
            last_use[p->steps[i].in[j]] = (int16_t)i;
    }
}

/* The most values, other than constants, that the program holds at once. */
static int dnl_most_live(const dnl_program *p)
{
    int16_t last_use[DNL_MAX_STEPS];
    int most = 0;
    dnl_program_last_uses(p, last_use);
    for (int i = 0; i < p->count; i++) {
        int live = 0;
        for (int v = 0; v <= i; v++)
            live += last_use[v] > i && p->steps[v].op != DNL_LANE_CONSTANT;
        most = live > most ? live : most;
    }
    return most;
}

#endif

/* ================================================================================================
 * src/lanes/constants.h
 * ============================================================================================= */

/* Steps that have a constant for an operand, of which conversions and math are made. */
#ifndef DNL_LANES_CONSTANTS_H
#define DNL_LANES_CONSTANTS_H

/* x op bits. */
DNL_COLD static dnl_value dnl_lane_with_bits(dnl_program *p, dnl_lane_op op, dnl_value x,
                                             uint32_t bits)
{
    return dnl_lane_binary(p, op, x, dnl_lane_bits(p, bits));
}

DNL_COLD static dnl_value dnl_lane_plus(dnl_program *p, dnl_value x, float shift)
{
    return dnl_lane_add(p, x, dnl_lane_float(p, shift));
}

/* A scale of 1 takes no step. */
DNL_COLD static dnl_value dnl_lane_times(dnl_program *p, dnl_value x, float scale)
{
    if (dnl_float_bits(scale) == dnl_float_bits(1))
        return x;
    return dnl_lane_mul(p, x, dnl_lane_float(p, scale));
}

DNL_COLD static dnl_value dnl_lane_affine(dnl_program *p, dnl_value x, float scale, float shift)
{
    dnl_value factor = dnl_lane_float(p, scale);
    return dnl_lane_fma(p, x, factor, dnl_lane_float(p, shift));
}

static dnl_value dnl_lane_over(dnl_program *p, float numerator, dnl_value x)
{
    return dnl_lane_div(p, dnl_lane_float(p, numerator), x);
}

/* The bound comes first in these two, so that they keep NaN. */
DNL_COLD static dnl_value dnl_lane_at_least(dnl_program *p, dnl_value x, float low)
{
    return dnl_lane_binary(p, DNL_LANE_MAX, dnl_lane_float(p, low), x);
}

DNL_COLD static dnl_value dnl_lane_at_most(dnl_program *p, dnl_value x, float high)
{
    return dnl_lane_binary(p, DNL_LANE_MIN, dnl_lane_float(p, high), x);
}

static dnl_value dnl_lane_clip(dnl_program *p, dnl_value x, float low, float high)
{
    return dnl_lane_at_most(p, dnl_lane_at_least(p, x, low), high);
}

DNL_COLD static dnl_value dnl_lane_abs(dnl_program *p, dnl_value x)
{
    return dnl_lane_with_bits(p, DNL_LANE_AND, x, ~DNL_F32_SIGN);
}

/* c[0] + c[1] x + ..., by Horner's rule. */
DNL_COLD static dnl_value dnl_lane_polynomial(dnl_program *p, dnl_value x, const float *c,
                                              int count)
{
    dnl_value sum = dnl_lane_float(p, c[count - 1]);
    for (int i = count - 2; i >= 0; i--)
        sum = dnl_lane_fma(p, sum, x, dnl_lane_float(p, c[i]));
    return sum;
}

#endif

/* ================================================================================================
 * src/lanes/convert.h
 * ============================================================================================= */

/* Conversions between f32 and the other types, as lane programs, so that every back end gives the
 * same bits. No result depends on the thread's rounding mode (but for s32 to f32), or on whether it
 * flushes denormals: the fp8 types travel through f16, whose conversions ignore both.
 *
 *     f16   s eeeee mmmmmmmmmm   bias 15
 *     e5m2  s eeeee mm           the high byte of an f16
 *     e4m3  s  eeee mmm          bias 7; no infinity, and only 1111 111 is NaN */
#ifndef DNL_LANES_CONVERT_H
#define DNL_LANES_CONVERT_H

/* With a zero put above its exponent, an e4m3 is the f16 of 1/256 of its value. */
static dnl_value dnl_lane_from_e4m3(dnl_program *p, dnl_value bits)
{
    /* Adding the sign bit to itself moves it up and leaves that zero. Adding 1 first flips the bit
     * for NaN alone, which so gets a one there, and becomes an f16 NaN. */
    dnl_value next = dnl_lane_with_bits(p, DNL_LANE_IADD, bits, 1);
    dnl_value sign = dnl_lane_with_bits(p, DNL_LANE_AND, next, 0x80);
    dnl_value spread = dnl_lane_binary(p, DNL_LANE_IADD, bits, sign);
    dnl_value half = dnl_lane_shift(p, DNL_LANE_SHL, spread, 7);
    dnl_value scaled = dnl_lane_unary(p, DNL_LANE_FROM_F16, half);
    return dnl_lane_times(p, scaled, 256);
}

/* The f32 value of `bits`, which is what a load of `type` gave. */
DNL_COLD static dnl_value dnl_lane_widen(dnl_program *p, dnl_type type, dnl_value bits)
{
    if (dnl_is_integer(type))
        return dnl_lane_unary(p, DNL_LANE_TO_FLOAT, bits);
    switch (type) {
    case DNL_BF16: return dnl_lane_shift(p, DNL_LANE_SHL, bits, 16);
    case DNL_F16: return dnl_lane_unary(p, DNL_LANE_FROM_F16, bits);
    case DNL_F8_E4M3: return dnl_lane_from_e4m3(p, bits);
    case DNL_F8_E5M2:
        return dnl_lane_unary(p, DNL_LANE_FROM_F16, dnl_lane_shift(p, DNL_LANE_SHL, bits, 8));
    default: return bits;
    }
}

static dnl_value dnl_lane_to_bf16(dnl_program *p, dnl_value x)
{
    /* Add just under a half, or exactly a half if the bits that stay are odd. */
    dnl_value odd = dnl_lane_with_bits(p, DNL_LANE_AND, dnl_lane_shift(p, DNL_LANE_SHR, x, 16), 1);
    dnl_value nudged = dnl_lane_with_bits(p, DNL_LANE_IADD, x, 0x7FFF);
    dnl_value rounded = dnl_lane_binary(p, DNL_LANE_IADD, nudged, odd);
    /* That could turn a NaN into infinity or zero. */
    dnl_value kept = dnl_lane_select(p, x, DNL_IF_EQ, x, rounded, dnl_lane_bits(p, DNL_F32_NAN));
    return dnl_lane_shift(p, DNL_LANE_SHR, kept, 16);
}

/* Rounds x to a format with `digits` bits after the point and this exponent bias, and returns the
 * f16 that has the same fields. Going to f16 first would round twice. */
DNL_COLD static dnl_value dnl_lane_round_in_f16(dnl_program *p, dnl_value x, uint32_t digits,
                                                uint32_t bias)
{
    /* The power of two at or below |x|, but no less than the format's smallest normal number. */
    dnl_value power = dnl_lane_with_bits(p, DNL_LANE_AND, x, DNL_F32_INFINITY);
    power = dnl_lane_with_bits(p, DNL_LANE_IMAX, power, (127 + 1 - bias) << 23);
    /* Count x in units of the last place, power / 2^digits. Both multiplications are exact. */
    dnl_value per_unit =
        dnl_lane_binary(p, DNL_LANE_ISUB, dnl_lane_bits(p, (2 * 127 + digits) << 23), power);
    dnl_value units = dnl_lane_unary(p, DNL_LANE_ROUND, dnl_lane_mul(p, x, per_unit));
    dnl_value unit = dnl_lane_with_bits(p, DNL_LANE_ISUB, power, (digits + 15 - bias) << 23);
    return dnl_lane_unary(p, DNL_LANE_TO_F16, dnl_lane_mul(p, units, unit));
}

static dnl_value dnl_lane_to_e4m3(dnl_program *p, dnl_value x)
{
    dnl_value size = dnl_lane_at_most(p, dnl_lane_abs(p, x), 448); /* its largest number */
    dnl_value fields = dnl_lane_shift(p, DNL_LANE_SHR, dnl_lane_round_in_f16(p, size, 3, 7), 7);
    fields = dnl_lane_with_bits(p, DNL_LANE_IMIN, fields, 0x7F); /* only NaN is higher */
    dnl_value top = dnl_lane_shift(p, DNL_LANE_SHR, x, 24);
    return dnl_lane_binary(p, DNL_LANE_OR, fields, dnl_lane_with_bits(p, DNL_LANE_AND, top, 0x80));
}

static dnl_value dnl_lane_to_nearest_int(dnl_program *p, dnl_value x)
{
    return dnl_lane_unary(p, DNL_LANE_TO_INT, dnl_lane_unary(p, DNL_LANE_ROUND, x));
}

/* NaN passes both bounds and becomes INT32_MIN, of which a narrow store keeps only zeros. */
static dnl_value dnl_lane_to_small_int(dnl_program *p, dnl_value x, float low, float high)
{
    return dnl_lane_to_nearest_int(p, dnl_lane_clip(p, x, low, high));
}

/* Whatever is out of range becomes INT32_MIN, which is right only at the low end. */
static dnl_value dnl_lane_to_s32(dnl_program *p, dnl_value x)
{
    dnl_value whole = dnl_lane_to_nearest_int(p, x);
    dnl_value limit = dnl_lane_float(p, 2147483648.0f);
    whole = dnl_lane_select(p, limit, DNL_IF_LE, x, dnl_lane_bits(p, INT32_MAX), whole);
    return dnl_lane_select(p, x, DNL_IF_EQ, x, whole, dnl_lane_bits(p, 0));
}

/* What to store as `type` for the f32 x. The bits above a float type's size are zero, while those
 * above an integer type's mean nothing. */
DNL_COLD static dnl_value dnl_lane_narrow(dnl_program *p, dnl_type type, dnl_value x)
{
    if (type == DNL_S16)
        return dnl_lane_to_small_int(p, x, INT16_MIN, INT16_MAX);
    switch (type) {
    case DNL_BF16: return dnl_lane_to_bf16(p, x);
    case DNL_F16: return dnl_lane_unary(p, DNL_LANE_TO_F16, x);
    case DNL_F8_E4M3: return dnl_lane_to_e4m3(p, x);
    case DNL_F8_E5M2: return dnl_lane_shift(p, DNL_LANE_SHR, dnl_lane_round_in_f16(p, x, 2, 15), 8);
    case DNL_S32: return dnl_lane_to_s32(p, x);
    case DNL_S8: return dnl_lane_to_small_int(p, x, INT8_MIN, INT8_MAX);
    case DNL_U8: return dnl_lane_to_small_int(p, x, 0, UINT8_MAX);
    default: return x;
    }
}

/* Element `index` of a word of several, as a load would give it. */
static dnl_value dnl_lane_field(dnl_program *p, dnl_value word, dnl_type type, int index)
{
    int bits = 8 * dnl_type_size(type);
    word = dnl_lane_shift(p, DNL_LANE_SHL, word, 32 - bits * (index + 1));
    return dnl_lane_shift(p, type == DNL_S8 ? DNL_LANE_SAR : DNL_LANE_SHR, word, 32 - bits);
}

/* Puts x into a word as its element `index`, above those that it has. */
static dnl_value dnl_lane_join(dnl_program *p, dnl_value word, dnl_value x, dnl_type type,
                               int index)
{
    x = dnl_lane_shift(p, DNL_LANE_SHL, x, 8 * dnl_type_size(type) * index);
    return dnl_lane_binary(p, DNL_LANE_OR, word, x);
}

#endif

/* ================================================================================================
 * src/lanes/math.h
 * ============================================================================================= */

/* Elementary functions as lane programs: exp, log, tanh, the logistic function and pow.
 *
 * Each reduces its argument to a short interval, and approximates there. tools/fit.py makes the
 * tables, which run from the constant term up; the error beside each is that of the approximation
 * alone. docs/accuracy.md has the measured totals. */
#ifndef DNL_LANES_MATH_H
#define DNL_LANES_MATH_H

/* log(2) as a float, and what that leaves over. */
#define DNL_LN2 0.693147182f
#define DNL_LN2_REST (-1.90465421e-9f)

/* The arguments that take dnl_lane_reduce's scale to exactly 0, and to infinity. They stop short of
 * -127 log(2) and 128 log(2), so that no rounding mode takes the exponent out of its field. */
#define DNL_EXP_VANISHES (-88.0f)
#define DNL_EXP_OVERFLOWS 88.5f

/* ---- Exponentials ---------------------------------------------------------------------------- */

/* exp(rate * x) = scale * exp(rate * rest), where scale = 2^n and |rate * rest| <= log(2) / 2.
 * `rate` is plus or minus a power of two, so it folds exactly into the constants. */
typedef struct dnl_reduced {
    dnl_value scale, rest;
} dnl_reduced;

typedef enum dnl_reduction {
    /* One step shorter, but the exponential is off by n * 2e-9 of itself. For a function that has
     * levelled out before n is large. */
    DNL_REDUCE_ROUGHLY,
    DNL_REDUCE_CLOSELY
} dnl_reduction;

/* rate * x must lie from DNL_EXP_VANISHES to DNL_EXP_OVERFLOWS. */
DNL_COLD static dnl_reduced dnl_lane_reduce(dnl_program *p, dnl_value x, float rate,
                                            dnl_reduction how)
{
    /* Floats near 1.5 * 2^23 are whole numbers. So adding this rounds to n, and leaves n + 127 in
     * the low bits, from where one shift makes it the exponent of a float. */
    const float rounder = 12582912.0f + 127;
    dnl_value biased = dnl_lane_affine(p, x, rate * 1.44269504f, rounder);
    dnl_value n = dnl_lane_plus(p, biased, -rounder);

    dnl_reduced reduced;
    reduced.scale = dnl_lane_shift(p, DNL_LANE_SHL, biased, 23);
    reduced.rest = dnl_lane_fnma(p, n, dnl_lane_float(p, DNL_LN2 / rate), x);
    if (how == DNL_REDUCE_CLOSELY)
        reduced.rest = dnl_lane_fnma(p, n, dnl_lane_float(p, DNL_LN2_REST / rate), reduced.rest);
    return reduced;
}

/* (exp(rate * r) - 1) / r, for the rest r of a reduction. */
static dnl_value dnl_lane_exp_chord(dnl_program *p, dnl_value r, float rate)
{
    /* (exp(r) - 1) / r for |r| <= 0.3467, with a relative error of 1.4e-8. */
    float c[] = {1.0f, 0.49999997f, 0.16666546f, 0.041667435f, 0.00836626f, 0.0013870662f};
    float power = 1;
    for (int i = 0; i < DNL_COUNT(c); i++) {
        power *= rate;
        c[i] *= power;
    }
    return dnl_lane_polynomial(p, r, c, DNL_COUNT(c));
}

/* exp(rate * x), where rate * x is at least DNL_EXP_VANISHES and at most 88. A result below 1e-38
 * may become 0. */
DNL_COLD static dnl_value dnl_lane_bounded_exp(dnl_program *p, dnl_value x, float rate)
{
    dnl_reduced e = dnl_lane_reduce(p, x, rate, DNL_REDUCE_CLOSELY);
    dnl_value chord = dnl_lane_exp_chord(p, e.rest, rate);
    return dnl_lane_mul(p, dnl_lane_fma(p, chord, e.rest, dnl_lane_float(p, 1)), e.scale);
}

/* exp(-rate * |x|), likewise, for every x. */
static dnl_value dnl_lane_decay(dnl_program *p, dnl_value x, float rate)
{
    dnl_value size = dnl_lane_at_most(p, dnl_lane_abs(p, x), -DNL_EXP_VANISHES / rate);
    return dnl_lane_bounded_exp(p, size, -rate);
}

/* factor * exp(x + tail) for every x, where `tail` is a small correction or DNL_NO_VALUE.
 *
 * A single power of two cannot reach the subnormals or the top binade. So this reduces x / 2, and
 * multiplies by the scale twice. */
DNL_COLD static dnl_value dnl_lane_scaled_exp(dnl_program *p, float factor, dnl_value x,
                                              dnl_value tail)
{
    /* exp(r) for |r| <= 0.6933, with a relative error of 1.4e-8. */
    static const float c[] = {1.0f,         1.0f,         0.50000036f,   0.16666618f,
                              0.041661233f, 0.008335938f, 0.0014104682f, 0.00019629051f};
    x = dnl_lane_clip(p, x, 2 * DNL_EXP_VANISHES, 2 * DNL_EXP_OVERFLOWS);
    dnl_reduced half = dnl_lane_reduce(p, x, 0.5f, DNL_REDUCE_CLOSELY);
    dnl_value r = tail == DNL_NO_VALUE ? half.rest : dnl_lane_add(p, half.rest, tail);
    dnl_value y = dnl_lane_times(p, dnl_lane_polynomial(p, r, c, DNL_COUNT(c)), factor);
    return dnl_lane_mul(p, dnl_lane_mul(p, y, half.scale), half.scale);
}

static dnl_value dnl_lane_exp(dnl_program *p, dnl_value x)
{
    return dnl_lane_scaled_exp(p, 1, x, DNL_NO_VALUE);
}

/* exp(x) - 1 for x <= 0, as scale * (exp(rest) - 1) + (scale - 1), which does not cancel. */
static dnl_value dnl_lane_expm1(dnl_program *p, dnl_value x)
{
    x = dnl_lane_at_least(p, x, -20); /* the result rounds to -1 from here down */
    dnl_reduced e = dnl_lane_reduce(p, x, 1, DNL_REDUCE_ROUGHLY);
    dnl_value chord = dnl_lane_exp_chord(p, e.rest, 1);
    dnl_value run = dnl_lane_mul(p, e.rest, e.scale);
    return dnl_lane_fma(p, chord, run, dnl_lane_plus(p, e.scale, -1));
}

/* 1 + exp(-x), for x >= -DNL_EXP_OVERFLOWS. */
static dnl_value dnl_lane_one_plus_decay(dnl_program *p, dnl_value x, dnl_reduction how)
{
    /* exp(-r) for |r| <= 0.3467, with a relative error of 9.2e-8. */
    static const float c[] = {1.0f,         -0.9999997f,  0.4999915f,
                              -0.16667648f, 0.041897874f, -0.008289736f};
    dnl_reduced e = dnl_lane_reduce(p, dnl_lane_at_most(p, x, -DNL_EXP_VANISHES), -1, how);
    dnl_value rest = dnl_lane_polynomial(p, e.rest, c, DNL_COUNT(c));
    return dnl_lane_fma(p, rest, e.scale, dnl_lane_float(p, 1));
}

/* 1 / (1 + exp(-x)). A result below 1e-38 may become 0.
 *
 * It must divide anyway, so it takes exp(-r) as a ratio too, which is a shorter chain of steps than
 * a polynomial: the Pade approximant (even - odd) / (even + odd), with even = 120 + 12 r^2 and
 * odd = 60 r + r^3. Its relative error is 6e-9. Dividing both by 160 puts their sum and difference
 * just below 1, where rounding costs least. */
DNL_COLD static dnl_value dnl_lane_sigmoid(dnl_program *p, dnl_value x, dnl_reduction how)
{
    x = dnl_lane_clip(p, x, -DNL_EXP_OVERFLOWS, -DNL_EXP_VANISHES);
    dnl_reduced e = dnl_lane_reduce(p, x, -1, how);
    dnl_value square = dnl_lane_mul(p, e.rest, e.rest);
    dnl_value even = dnl_lane_affine(p, square, 12.0f / 160, 120.0f / 160);
    dnl_value odd_over_r = dnl_lane_affine(p, square, 1.0f / 160, 60.0f / 160);
    dnl_value above = dnl_lane_fnma(p, odd_over_r, e.rest, even);
    dnl_value below = dnl_lane_fma(p, odd_over_r, e.rest, even);
    return dnl_lane_div(p, below, dnl_lane_fma(p, above, e.scale, below));
}

/* With x = a + r and exp(2 a) = s, tanh(a) is (s - 1) / (s + 1), and the addition formula gives
 *
 *     tanh(x) = ((s - 1) + (s + 1) tanh(r)) / ((s + 1) + (s - 1) tanh(r))
 *
 * Near 0, s is 1 and nothing cancels. The result never leaves [-1, 1]. */
DNL_COLD static dnl_value dnl_lane_tanh(dnl_program *p, dnl_value x)
{
    /* tanh(r) = r + r^3 c(r^2) for |r| <= 0.1734, with a relative error of 5.5e-8. */
    static const float c[] = {-0.33331272f, 0.13110562f};
    x = dnl_lane_clip(p, x, -10, 10); /* the result rounds to -1 or 1 beyond */
    dnl_reduced e = dnl_lane_reduce(p, x, 2, DNL_REDUCE_ROUGHLY);
    dnl_value square = dnl_lane_mul(p, e.rest, e.rest);
    dnl_value cube = dnl_lane_mul(p, square, e.rest);
    dnl_value t = dnl_lane_fma(p, dnl_lane_polynomial(p, square, c, DNL_COUNT(c)), cube, e.rest);

    dnl_value less = dnl_lane_plus(p, e.scale, -1);
    dnl_value more = dnl_lane_plus(p, e.scale, 1);
    dnl_value numerator = dnl_lane_fma(p, more, t, less);
    return dnl_lane_div(p, numerator, dnl_lane_fma(p, less, t, more));
}

/* ---- Logarithms ------------------------------------------------------------------------------ */

/* x = 2^exponent * (1 + fraction) exactly, with 1 + fraction from sqrt(1/2) to sqrt(2). */
typedef struct dnl_factored {
    dnl_value exponent, fraction;
} dnl_factored;

/* For a finite x > 0. */
DNL_COLD static dnl_factored dnl_lane_factor(dnl_program *p, dnl_value x)
{
    /* Scaling everything below 1 by 2^23 brings the subnormals into the normal range. */
    dnl_value zero = dnl_lane_float(p, 0), one = dnl_lane_float(p, 1);
    dnl_value boost = dnl_lane_select(p, x, DNL_IF_LT, one, dnl_lane_float(p, 23), zero);
    dnl_value normal = dnl_lane_select(p, x, DNL_IF_LT, one, dnl_lane_times(p, x, 8388608), x);

    /* Subtracting the bits of sqrt(1/2) leaves the wanted exponent in the exponent field. */
    dnl_value offset = dnl_lane_binary(p, DNL_LANE_ISUB, normal, dnl_lane_float(p, 0.70710678f));
    dnl_value field = dnl_lane_with_bits(p, DNL_LANE_AND, offset, DNL_F32_SIGN | DNL_F32_INFINITY);
    dnl_value exponent = dnl_lane_shift(p, DNL_LANE_SAR, offset, 23);

    dnl_factored factored;
    factored.exponent = dnl_lane_sub(p, dnl_lane_unary(p, DNL_LANE_TO_FLOAT, exponent), boost);
    factored.fraction = dnl_lane_sub(p, dnl_lane_binary(p, DNL_LANE_ISUB, normal, field), one);
    return factored;
}

/* x < 2 x holds only for a finite x > 0. */
static dnl_value dnl_lane_if_finite_positive(dnl_program *p, dnl_value x, dnl_value then,
                                             dnl_value otherwise)
{
    return dnl_lane_select(p, x, DNL_IF_LT, dnl_lane_add(p, x, x), then, otherwise);
}

static dnl_value dnl_lane_log(dnl_program *p, dnl_value x)
{
    /* log(1 + f) = f + f^2 c(f) from -0.2929 to 0.4142, with a relative error of 3e-8. */
    static const float c[] = {-0.4999999f,  0.33333945f, -0.25001776f, 0.1996224f,
                              -0.16570313f, 0.14916354f, -0.14307721f, 0.08738795f};
    dnl_factored parts = dnl_lane_factor(p, x);
    dnl_value f = parts.fraction;
    dnl_value y = dnl_lane_polynomial(p, f, c, DNL_COUNT(c));
    y = dnl_lane_fma(p, y, dnl_lane_mul(p, f, f), f);
    y = dnl_lane_fma(p, parts.exponent, dnl_lane_float(p, DNL_LN2), y);

    /* Infinity and NaN are their own logarithms, and spreading a set sign bit makes a NaN. */
    dnl_value edge = dnl_lane_binary(p, DNL_LANE_OR, x, dnl_lane_shift(p, DNL_LANE_SAR, x, 31));
    dnl_value pole = dnl_lane_bits(p, DNL_F32_SIGN | DNL_F32_INFINITY);
    edge = dnl_lane_select(p, x, DNL_IF_EQ, dnl_lane_float(p, 0), pole, edge);
    return dnl_lane_if_finite_positive(p, x, y, edge);
}

/* ---- Powers ---------------------------------------------------------------------------------- */

/* A number held to more than a float's precision, as head + tail. */
typedef struct dnl_extended {
    dnl_value head, tail;
} dnl_extended;

/* log(x) to about 29 bits, for a finite x > 0, since pow multiplies its error by up to 100.
 * log(1 + f) = 2 atanh(u / 2) = u + u^3 / 12 + ..., where u = f / (1 + f / 2). */
DNL_COLD static dnl_extended dnl_lane_extended_log(dnl_program *p, dnl_value x)
{
    /* 2 atanh(u / 2) = u + u^3 c(u^2) for |u| <= 0.3432, with a relative error of 2.5e-11. */
    static const float c[] = {0.08333333f, 0.012500304f, 0.0022264682f, 0.0004741964f};
    dnl_factored parts = dnl_lane_factor(p, x);
    dnl_value f = parts.fraction, one = dnl_lane_float(p, 1), half = dnl_lane_float(p, 0.5f);
    dnl_value u = dnl_lane_div(p, f, dnl_lane_fma(p, f, half, one));

    /* What rounding took from u is the division's remainder, f - u - u f / 2, over its divisor.
     * Together with the slope of the series, that divisor becomes 1 + u / 2. */
    dnl_value half_u = dnl_lane_mul(p, u, half);
    dnl_value remainder = dnl_lane_fnma(p, half_u, f, dnl_lane_sub(p, f, u));
    dnl_value tail = dnl_lane_div(p, remainder, dnl_lane_add(p, half_u, one));
    dnl_value square = dnl_lane_mul(p, u, u);
    dnl_value series = dnl_lane_polynomial(p, square, c, DNL_COUNT(c));
    tail = dnl_lane_fma(p, parts.exponent, dnl_lane_float(p, 1.42860677e-6f), tail);
    tail = dnl_lane_fma(p, series, dnl_lane_mul(p, square, u), tail);

    /* With the constant above, this makes log(2). It has 15 bits, so its product is exact. */
    dnl_value whole = dnl_lane_times(p, parts.exponent, 0.693145752f);
    dnl_extended result;
    result.head = dnl_lane_add(p, whole, u);
    dnl_value lost = dnl_lane_add(p, dnl_lane_sub(p, whole, result.head), u);
    result.tail = dnl_lane_add(p, tail, lost);
    return result;
}

/* factor * exp(exponent * log(x)), for a finite x > 0. */
static dnl_value dnl_lane_positive_pow(dnl_program *p, float factor, dnl_value x, double exponent)
{
    dnl_extended logarithm = dnl_lane_extended_log(p, x);
    float rounded = (float)exponent, rest = (float)(exponent - (double)rounded);
    dnl_value y = dnl_lane_float(p, rounded);
    dnl_value minor = dnl_lane_mul(p, logarithm.tail, y);
    if (rest != 0)
        minor = dnl_lane_fma(p, logarithm.head, dnl_lane_float(p, rest), minor);
    dnl_value head = dnl_lane_fma(p, logarithm.head, y, minor);
    dnl_value tail = dnl_lane_sub(p, minor, dnl_lane_fnma(p, logarithm.head, y, head));
    /* The tail is large only if the head is out of range, but could then spoil the polynomial. */
    return dnl_lane_scaled_exp(p, factor, head, dnl_lane_clip(p, tail, -0.5f, 0.5f));
}

/* factor * pow(x, exponent), for any exponent but 0. */
DNL_COLD static dnl_value dnl_lane_general_pow(dnl_program *p, float factor, dnl_value x,
                                               double exponent)
{
    int64_t whole = (int64_t)exponent;
    bool is_whole = (double)whole == exponent;

    dnl_value size = dnl_lane_abs(p, x);
    dnl_value y = dnl_lane_positive_pow(p, factor, size, exponent);
    if (!is_whole) {
        dnl_value undefined = dnl_lane_bits(p, DNL_F32_NAN);
        y = dnl_lane_select(p, x, DNL_IF_EQ, size, y, undefined);
    }
    dnl_value edge =
        exponent > 0 ? dnl_lane_times(p, size, factor) : dnl_lane_over(p, factor, size);
    y = dnl_lane_if_finite_positive(p, size, y, edge);
    if (is_whole && whole % 2 != 0)
        y = dnl_lane_binary(p, DNL_LANE_XOR, y, dnl_lane_binary(p, DNL_LANE_XOR, x, size));
    return y;
}

/* pow(x, 1/2), which unlike sqrt is +0 at -0 and +inf at -inf. */
static dnl_value dnl_lane_root(dnl_program *p, dnl_value x)
{
    dnl_value root = dnl_lane_unary(p, DNL_LANE_SQRT, x);
    dnl_value size = dnl_lane_abs(p, x);
    return dnl_lane_if_finite_positive(p, size, root, size);
}

/* factor * pow(x, exponent), with C's rules for negative x, zeros, infinities and NaN. The exponent
 * is at most 2^53 in size. The factor goes in early, so it cannot magnify an underflow. */
DNL_COLD static dnl_value dnl_lane_pow(dnl_program *p, float factor, dnl_value x, double exponent)
{
    if (exponent == 0)
        return dnl_lane_float(p, factor);
    if (exponent == 0.5)
        return dnl_lane_times(p, dnl_lane_root(p, x), factor);
    if (exponent == -0.5)
        return dnl_lane_over(p, factor, dnl_lane_root(p, x));
    if (exponent == -1)
        return dnl_lane_over(p, factor, x);
    if (exponent == -2)
        return dnl_lane_div(p, dnl_lane_over(p, factor, x), x);
    if (exponent == 1 || exponent == 2 || exponent == 3 || exponent == 4) {
        dnl_value y = dnl_lane_times(p, x, factor);
        for (int i = 1; i < (int)exponent; i++)
            y = dnl_lane_mul(p, y, x);
        return y;
    }
    return dnl_lane_general_pow(p, factor, x, exponent);
}

#endif

/* ================================================================================================
 * src/lanes/activations.h
 * ============================================================================================= */

/* The activations and their derivatives, with PyTorch's values at the kinks.
 *
 * A function that ends in _slope gives f'(x). One that ends in _backward gives gradient * f'(x),
 * and selects where f' is 0 or 1, so that a closed gate stops even an infinite or NaN gradient. */
#ifndef DNL_LANES_ACTIVATIONS_H
#define DNL_LANES_ACTIVATIONS_H

/* ---- Made of straight pieces ----------------------------------------------------------------- */

/* x > 0 ? then : otherwise. */
static dnl_value dnl_lane_if_positive(dnl_program *p, dnl_value x, dnl_value then,
                                      dnl_value otherwise)
{
    return dnl_lane_select(p, dnl_lane_float(p, 0), DNL_IF_LT, x, then, otherwise);
}

/* x <= bound ? 0 : otherwise. */
static dnl_value dnl_lane_zero_up_to(dnl_program *p, dnl_value x, float bound, dnl_value otherwise)
{
    dnl_value zero = dnl_lane_float(p, 0);
    return dnl_lane_select(p, x, DNL_IF_LE, dnl_lane_float(p, bound), zero, otherwise);
}

static dnl_value dnl_lane_relu(dnl_program *p, dnl_value x)
{
    return dnl_lane_at_least(p, x, 0);
}

static dnl_value dnl_lane_leaky_relu(dnl_program *p, dnl_value x, float slope)
{
    if (slope == 0)
        return dnl_lane_relu(p, x); /* which is 0 at -inf, where the product would be NaN */
    dnl_value leak = dnl_lane_times(p, x, slope);
    if (slope > 0 && slope <= 1)
        return dnl_lane_binary(p, DNL_LANE_MAX, x, leak);
    return dnl_lane_if_positive(p, x, x, leak);
}

static dnl_value dnl_lane_clip_backward(dnl_program *p, dnl_value gradient, dnl_value x, float low,
                                        float high)
{
    dnl_value zero = dnl_lane_float(p, 0);
    gradient = dnl_lane_select(p, dnl_lane_float(p, low), DNL_IF_LT, x, gradient, zero);
    return dnl_lane_select(p, x, DNL_IF_LT, dnl_lane_float(p, high), gradient, zero);
}

static dnl_value dnl_lane_abs_backward(dnl_program *p, dnl_value gradient, dnl_value x)
{
    dnl_value zero = dnl_lane_float(p, 0);
    dnl_value negated = dnl_lane_with_bits(p, DNL_LANE_XOR, gradient, DNL_F32_SIGN);
    dnl_value left = dnl_lane_select(p, x, DNL_IF_LT, zero, negated, zero);
    return dnl_lane_select(p, zero, DNL_IF_LT, x, gradient, left);
}

static dnl_value dnl_lane_hardsigmoid(dnl_program *p, dnl_value x)
{
    return dnl_lane_clip(p, dnl_lane_affine(p, x, 1.0f / 6, 0.5f), 0, 1);
}

static dnl_value dnl_lane_hardswish(dnl_program *p, dnl_value x)
{
    x = dnl_lane_at_least(p, x, -3);
    dnl_value ramp = dnl_lane_times(p, dnl_lane_plus(p, x, 3), 1.0f / 6);
    return dnl_lane_mul(p, x, dnl_lane_at_most(p, ramp, 1));
}

static dnl_value dnl_lane_hardswish_backward(dnl_program *p, dnl_value gradient, dnl_value x)
{
    dnl_value middle = dnl_lane_mul(p, gradient, dnl_lane_affine(p, x, 1.0f / 3, 0.5f));
    gradient = dnl_lane_select(p, x, DNL_IF_LT, dnl_lane_float(p, 3), middle, gradient);
    return dnl_lane_zero_up_to(p, x, -3, gradient);
}

/* ---- Made of exponentials -------------------------------------------------------------------- */

static dnl_value dnl_lane_elu(dnl_program *p, dnl_value x, float alpha)
{
    return dnl_lane_if_positive(p, x, x, dnl_lane_times(p, dnl_lane_expm1(p, x), alpha));
}

static dnl_value dnl_lane_elu_backward(dnl_program *p, dnl_value gradient, dnl_value x, float alpha)
{
    dnl_value left = dnl_lane_mul(p, gradient, dnl_lane_times(p, dnl_lane_decay(p, x, 1), alpha));
    return dnl_lane_select(p, x, DNL_IF_LE, dnl_lane_float(p, 0), left, gradient);
}

/* numerator / (1 + e)^2, with the square expanded so that the rounding of 1 + e does not double. */
static dnl_value dnl_lane_over_one_plus_squared(dnl_program *p, dnl_value numerator, dnl_value e)
{
    dnl_value sum = dnl_lane_plus(p, e, 2);
    return dnl_lane_div(p, numerator, dnl_lane_fma(p, sum, e, dnl_lane_float(p, 1)));
}

/* sigmoid'(rate * x) = e / (1 + e)^2, where e = exp(-rate * |x|). */
static dnl_value dnl_lane_sigmoid_slope(dnl_program *p, dnl_value x, float rate)
{
    dnl_value e = dnl_lane_decay(p, x, rate);
    return dnl_lane_over_one_plus_squared(p, e, e);
}

static dnl_value dnl_lane_tanh_slope(dnl_program *p, dnl_value x)
{
    return dnl_lane_times(p, dnl_lane_sigmoid_slope(p, x, 2), 4);
}

/* relu(x) + log(1 + e), where e = exp(-|x|). */
static dnl_value dnl_lane_softplus(dnl_program *p, dnl_value x)
{
    /* log(1 + e) / e from 0 to 1, with a relative error of 3.3e-8. */
    static const float c[] = {1.0f,         -0.49999648f, 0.3332133f,  -0.24857217f, 0.19153848f,
                              -0.13754188f, 0.07920883f,  -0.0300683f, 0.0053654225f};
    dnl_value e = dnl_lane_decay(p, x, 1);
    dnl_value ratio = dnl_lane_polynomial(p, e, c, DNL_COUNT(c));
    return dnl_lane_fma(p, ratio, e, dnl_lane_relu(p, x));
}

/* ---- x times a gate -------------------------------------------------------------------------- */

/* Where the gate rises symmetrically from 0 to 1, f(x) - f(-x) = x. So f'(x) follows from
 * `left`, which is f'(-|x|). */
static dnl_value dnl_lane_mirror_slope(dnl_program *p, dnl_value x, dnl_value left)
{
    return dnl_lane_if_positive(p, x, dnl_lane_sub(p, dnl_lane_float(p, 1), left), left);
}

/* The slope of x * sigmoid(u(x)) for an odd u, given u(a) and a * u'(a) at a = |x|. On the left it
 * is e (1 + e - a u'(a)) / (1 + e)^2, where e = exp(-u(a)). */
DNL_COLD static dnl_value dnl_lane_gated_slope(dnl_program *p, dnl_value x, dnl_value u,
                                               dnl_value growth)
{
    dnl_value e = dnl_lane_bounded_exp(p, u, -1);
    dnl_value numerator = dnl_lane_fma(p, dnl_lane_sub(p, e, growth), e, e);
    return dnl_lane_mirror_slope(p, x, dnl_lane_over_one_plus_squared(p, numerator, e));
}

static dnl_value dnl_lane_swish(dnl_program *p, dnl_value x)
{
    x = dnl_lane_at_least(p, x, -DNL_EXP_OVERFLOWS);
    return dnl_lane_div(p, x, dnl_lane_one_plus_decay(p, x, DNL_REDUCE_CLOSELY));
}

static dnl_value dnl_lane_swish_slope(dnl_program *p, dnl_value x)
{
    dnl_value a = dnl_lane_at_most(p, dnl_lane_abs(p, x), -DNL_EXP_VANISHES);
    return dnl_lane_gated_slope(p, x, a, a);
}

/* (1 + tanh(t)) / 2 = sigmoid(2 t), so the approximate GELU's gate is sigmoid(u), where
 * u = x (LINEAR + CUBIC x^2). */
#define DNL_GELU_LINEAR 1.59576912f  /* sqrt(8 / pi) */
#define DNL_GELU_CUBIC 0.0713548163f /* 0.044715 times that */

static dnl_value dnl_lane_gelu_tanh(dnl_program *p, dnl_value x)
{
    x = dnl_lane_at_least(p, x, -10.05f); /* where -u is about DNL_EXP_OVERFLOWS */
    dnl_value ratio = dnl_lane_affine(p, dnl_lane_mul(p, x, x), DNL_GELU_CUBIC, DNL_GELU_LINEAR);
    dnl_value u = dnl_lane_mul(p, x, ratio);
    return dnl_lane_div(p, x, dnl_lane_one_plus_decay(p, u, DNL_REDUCE_ROUGHLY));
}

static dnl_value dnl_lane_gelu_tanh_slope(dnl_program *p, dnl_value x)
{
    dnl_value a = dnl_lane_at_most(p, dnl_lane_abs(p, x), 10.03f); /* where exp(-u) becomes 0 */
    dnl_value square = dnl_lane_mul(p, a, a);
    dnl_value u = dnl_lane_mul(p, a, dnl_lane_affine(p, square, DNL_GELU_CUBIC, DNL_GELU_LINEAR));
    dnl_value slope = dnl_lane_affine(p, square, 3 * DNL_GELU_CUBIC, DNL_GELU_LINEAR);
    return dnl_lane_gated_slope(p, x, u, dnl_lane_mul(p, a, slope));
}

/* gelu(x) = relu(x) - a Q(a), where a = |x| and Q is the normal distribution's tail. Q falls too
 * steeply for a polynomial, but its fifth root does not, so this needs no exponential and no
 * division. */
static dnl_value dnl_lane_gelu(dnl_program *p, dnl_value x)
{
    /* Q(a)^(1/5) from 0 to 5.6, with an absolute error in gelu of 6.2e-8. */
    static const float c[] = {0.8705506f,      -0.13891916f,   -0.04434591f,
                              0.0019677982f,   0.002844215f,   3.7714533e-05f,
                              -0.00018861359f, 3.0679825e-05f, -1.559267e-06f};
    dnl_value relu = dnl_lane_relu(p, x), a = dnl_lane_abs(p, x);
    dnl_value root = dnl_lane_polynomial(p, a, c, DNL_COUNT(c));
    dnl_value scaled = dnl_lane_mul(p, root, a), square = dnl_lane_mul(p, root, root);
    dnl_value y = dnl_lane_fnma(p, dnl_lane_mul(p, square, square), scaled, relu);
    /* Past its interval the polynomial turns negative for good, so the minimum is relu(x). */
    return dnl_lane_binary(p, DNL_LANE_MIN, y, relu);
}

static dnl_value dnl_lane_gelu_slope(dnl_program *p, dnl_value x)
{
    /* gelu'(-a) = exp(-a^2 / 2) c(a) from 0 to 13.3, with an absolute error of 1.8e-8. */
    static const float c[] = {0.5f,         -0.79788345f,   0.24997771f,   -0.13282636f,
                              0.061968427f, -0.025529182f,  0.009050271f,  -0.002614188f,
                              0.00057164f,  -8.640014e-05f, 7.894529e-06f, -3.2457837e-07f};
    dnl_value a = dnl_lane_at_most(p, dnl_lane_abs(p, x), 13.26f); /* where e becomes 0 */
    dnl_value e = dnl_lane_bounded_exp(p, dnl_lane_mul(p, a, a), -0.5f);
    dnl_value left = dnl_lane_mul(p, e, dnl_lane_polynomial(p, a, c, DNL_COUNT(c)));
    return dnl_lane_mirror_slope(p, x, left);
}

/* Mish's gate is tanh(softplus(x)) = h / (1 + h), where h = e + e^2 / 2 and e = exp(x). It rounds
 * to 1 from here up. */
#define DNL_MISH_REACH 20.0f

static dnl_value dnl_lane_mish(dnl_program *p, dnl_value x)
{
    x = dnl_lane_at_least(p, x, DNL_EXP_VANISHES);
    dnl_value e = dnl_lane_bounded_exp(p, dnl_lane_at_most(p, x, DNL_MISH_REACH), 1);
    dnl_value h = dnl_lane_fma(p, dnl_lane_times(p, e, 0.5f), e, e);
    return dnl_lane_mul(p, x, dnl_lane_div(p, h, dnl_lane_plus(p, h, 1)));
}

/* (h (1 + h) + x (e + e^2)) / (1 + h)^2. */
static dnl_value dnl_lane_mish_slope(dnl_program *p, dnl_value x)
{
    x = dnl_lane_clip(p, x, DNL_EXP_VANISHES, DNL_MISH_REACH);
    dnl_value e = dnl_lane_bounded_exp(p, x, 1);
    dnl_value h = dnl_lane_fma(p, dnl_lane_times(p, e, 0.5f), e, e);
    dnl_value sum = dnl_lane_plus(p, h, 1);
    dnl_value growth = dnl_lane_div(p, dnl_lane_fma(p, e, e, e), sum);
    return dnl_lane_div(p, dnl_lane_fma(p, x, growth, h), sum);
}

#endif

/* ================================================================================================
 * src/lanes/post.h
 * ============================================================================================= */

/* Post-ops: making them, and checking them. */
#ifndef DNL_LANES_POST_H
#define DNL_LANES_POST_H

/* ---- Constructors ---------------------------------------------------------------------------- */

DNNL_LITE_API dnl_post dnl_activation(dnl_post_kind kind)
{
    dnl_post post;
    DNL_CLEAR(post);
    memcpy(&post.kind, &kind, sizeof kind); /* see dnl_enum_number */
    return post;
}

static dnl_post dnl_post_with(dnl_post_kind kind, float alpha, float beta)
{
    dnl_post post = dnl_activation(kind);
    post.alpha = alpha;
    post.beta = beta;
    post.has_parameters = true;
    return post;
}

DNNL_LITE_API dnl_post dnl_leaky_relu(float slope)
{
    return dnl_post_with(DNL_LEAKY_RELU, slope, 0);
}

DNNL_LITE_API dnl_post dnl_elu(float alpha)
{
    return dnl_post_with(DNL_ELU, alpha, 0);
}

DNNL_LITE_API dnl_post dnl_clip(float low, float high)
{
    return dnl_post_with(DNL_CLIP, low, high);
}

DNNL_LITE_API dnl_post dnl_linear(float scale, float shift)
{
    return dnl_post_with(DNL_LINEAR, scale, shift);
}

DNNL_LITE_API dnl_post dnl_pow(float exponent)
{
    return dnl_post_with(DNL_POW, exponent, 0);
}

DNNL_LITE_API dnl_post dnl_binary(dnl_post_kind kind, dnl_tensor operand)
{
    dnl_post post = dnl_activation(DNL_NO_POST);
    memcpy(&post.kind, &kind, sizeof kind);
    post.operand = operand;
    return post;
}

DNNL_LITE_API dnl_post dnl_sum(float scale)
{
    return dnl_post_with(DNL_SUM, scale, 0);
}

DNNL_LITE_API dnl_post dnl_sum_as(float scale, dnl_type type)
{
    dnl_post post = dnl_sum(scale);
    memcpy(&post.sum_type, &type, sizeof type);
    return post;
}

DNNL_LITE_API dnl_post dnl_derivative(dnl_post activation, dnl_tensor saved)
{
    activation.derivative = true;
    activation.operand = saved;
    return activation;
}

/* ---- Kinds ----------------------------------------------------------------------------------- */

/* In the order of dnl_post_kind. */
static const char *const dnl_post_names[] = {
    "none",        "relu",       "gelu",     "gelu_tanh", "tanh",   "sigmoid", "swish", "hardswish",
    "hardsigmoid", "mish",       "softplus", "abs",       "square", "sqrt",    "exp",   "log",
    "round",       "leaky_relu", "elu",      "clip",      "linear", "pow",     "add",   "sub",
    "mul",         "div",        "min",      "max",       "prelu",  "eq",      "ne",    "lt",
    "le",          "gt",         "ge",       "sum"};

/* This and all below but dnl_check_post are for post-ops that have passed it. */
static const char *dnl_post_name(dnl_post_kind kind)
{
    return dnl_post_names[kind];
}

static bool dnl_kind_is_activation(dnl_post_kind kind)
{
    return kind >= DNL_RELU && kind <= DNL_POW;
}

static bool dnl_kind_has_parameters(dnl_post_kind kind)
{
    return (kind >= DNL_LEAKY_RELU && kind <= DNL_POW) || kind == DNL_SUM;
}

static bool dnl_post_is_activation(const dnl_post *post)
{
    return dnl_kind_is_activation(post->kind) && !post->derivative;
}

static bool dnl_post_has_operand(const dnl_post *post)
{
    return (post->kind >= DNL_ADD && post->kind <= DNL_GE) || post->derivative;
}

/* ---- Checks ---------------------------------------------------------------------------------- */

static uint32_t dnl_magnitude_bits(float value)
{
    return dnl_float_bits(value) & ~DNL_F32_SIGN;
}

DNL_COLD static bool dnl_check_post_parameters(const dnl_post *post, int index, dnl_error *error)
{
    const char *name = dnl_post_name(post->kind);
    uint32_t alpha = dnl_magnitude_bits(post->alpha), beta = dnl_magnitude_bits(post->beta);
    if (!dnl_kind_has_parameters(post->kind)) {
        if (alpha || beta)
            return dnl_fail(error, DNL_INVALID,
                            "post[%d]: %s takes no parameters, but alpha is %g and beta is %g",
                            index, name, (double)post->alpha, (double)post->beta);
        return true;
    }
    if (!post->has_parameters)
        return dnl_fail(error, DNL_INVALID, "post[%d]: %s has parameters, so make it with dnl_%s",
                        index, name, name);
    if (alpha > DNL_F32_INFINITY || beta > DNL_F32_INFINITY)
        return dnl_fail(error, DNL_INVALID, "post[%d]: %s of %s is NaN", index,
                        alpha > DNL_F32_INFINITY ? "alpha" : "beta", name);
    if (post->kind == DNL_CLIP && post->alpha > post->beta)
        return dnl_fail(error, DNL_INVALID, "post[%d]: clip has low %.9g above high %.9g", index,
                        (double)post->alpha, (double)post->beta);
    return true;
}

/* Everything but the operand's own type and shape, and the size of sum_type. */
DNL_COLD static bool dnl_check_post(const dnl_post *post, int index, dnl_error *error)
{
    int kind = dnl_enum_number(&post->kind, sizeof post->kind);
    if (kind < 0 || kind >= DNL_COUNT(dnl_post_names))
        return dnl_fail(error, DNL_INVALID, "post[%d]: unknown kind %d", index, kind);
    const char *name = dnl_post_name(post->kind);

    int sum_type = dnl_enum_number(&post->sum_type, sizeof post->sum_type);
    if (sum_type < 0 || sum_type > DNL_U8)
        return dnl_fail(error, DNL_INVALID, "post[%d]: unknown sum_type %d", index, sum_type);
    if (sum_type != DNL_NO_TYPE && kind != DNL_SUM)
        return dnl_fail(error, DNL_INVALID, "post[%d]: %s takes no sum_type, but has %s", index,
                        name, dnl_type_name(post->sum_type));

    if (post->derivative && (!dnl_kind_is_activation(post->kind) || kind == DNL_ROUND))
        return dnl_fail(error, DNL_INVALID, "post[%d]: %s has no derivative", index, name);

    bool given = dnl_enum_number(&post->operand.type, sizeof post->operand.type) != DNL_NO_TYPE;
    if (given && !dnl_post_has_operand(post))
        return dnl_fail(error, DNL_INVALID, "post[%d]: %s takes no operand", index, name);
    if (!given && dnl_post_has_operand(post))
        return dnl_fail(error, DNL_INVALID, "post[%d]: %s%s needs an operand", index,
                        post->derivative ? "the derivative of " : "", name);
    return dnl_check_post_parameters(post, index, error);
}

#endif

/* ================================================================================================
 * src/lanes/apply.h
 * ============================================================================================= */

/* What each post-op appends to a lane program. The post-op has passed dnl_check_post. */
#ifndef DNL_LANES_APPLY_H
#define DNL_LANES_APPLY_H

/* pow's exponent. From 2^40 up they are all even, and give only 0, 1 and infinity. */
static float dnl_post_exponent(const dnl_post *post)
{
    const float largest = 1099511627776.0f;
    if (dnl_magnitude_bits(post->alpha) <= dnl_float_bits(largest))
        return post->alpha;
    return dnl_float_bits(post->alpha) & DNL_F32_SIGN ? -largest : largest;
}

DNL_COLD static dnl_value dnl_lane_activation(dnl_program *p, const dnl_post *post, dnl_value x)
{
    switch (post->kind) {
    case DNL_RELU: return dnl_lane_relu(p, x);
    case DNL_GELU: return dnl_lane_gelu(p, x);
    case DNL_GELU_TANH: return dnl_lane_gelu_tanh(p, x);
    case DNL_TANH: return dnl_lane_tanh(p, x);
    case DNL_SIGMOID: return dnl_lane_sigmoid(p, x, DNL_REDUCE_CLOSELY);
    case DNL_SWISH: return dnl_lane_swish(p, x);
    case DNL_HARDSWISH: return dnl_lane_hardswish(p, x);
    case DNL_HARDSIGMOID: return dnl_lane_hardsigmoid(p, x);
    case DNL_MISH: return dnl_lane_mish(p, x);
    case DNL_SOFTPLUS: return dnl_lane_softplus(p, x);
    case DNL_ABS: return dnl_lane_abs(p, x);
    case DNL_SQUARE: return dnl_lane_mul(p, x, x);
    case DNL_SQRT: return dnl_lane_unary(p, DNL_LANE_SQRT, x);
    case DNL_EXP: return dnl_lane_exp(p, x);
    case DNL_LOG: return dnl_lane_log(p, x);
    case DNL_ROUND: return dnl_lane_unary(p, DNL_LANE_ROUND, x);
    case DNL_LEAKY_RELU: return dnl_lane_leaky_relu(p, x, post->alpha);
    case DNL_ELU: return dnl_lane_elu(p, x, post->alpha);
    case DNL_CLIP: return dnl_lane_clip(p, x, post->alpha, post->beta);
    case DNL_LINEAR: return dnl_lane_affine(p, x, post->alpha, post->beta);
    case DNL_POW: return dnl_lane_pow(p, 1, x, dnl_post_exponent(post));
    default: return x;
    }
}

/* f'(x), for the activations that dnl_lane_backward leaves to it. */
DNL_COLD static dnl_value dnl_lane_slope(dnl_program *p, const dnl_post *post, dnl_value x)
{
    float exponent = dnl_post_exponent(post);
    switch (post->kind) {
    case DNL_GELU: return dnl_lane_gelu_slope(p, x);
    case DNL_GELU_TANH: return dnl_lane_gelu_tanh_slope(p, x);
    case DNL_TANH: return dnl_lane_tanh_slope(p, x);
    case DNL_SIGMOID: return dnl_lane_sigmoid_slope(p, x, 1);
    case DNL_SWISH: return dnl_lane_swish_slope(p, x);
    case DNL_MISH: return dnl_lane_mish_slope(p, x);
    case DNL_SOFTPLUS: return dnl_lane_sigmoid(p, x, DNL_REDUCE_CLOSELY);
    case DNL_SQUARE: return dnl_lane_add(p, x, x);
    case DNL_EXP: return dnl_lane_exp(p, x);
    case DNL_POW:
        return exponent == 0 ? dnl_lane_float(p, 0)
                             : dnl_lane_pow(p, post->alpha, x, (double)exponent - 1);
    default: return dnl_lane_float(p, post->alpha); /* linear */
    }
}

/* gradient * f'(x). */
DNL_COLD static dnl_value dnl_lane_backward(dnl_program *p, const dnl_post *post,
                                            dnl_value gradient, dnl_value x)
{
    switch (post->kind) {
    case DNL_RELU: return dnl_lane_zero_up_to(p, x, 0, gradient);
    case DNL_LEAKY_RELU:
        return dnl_lane_if_positive(p, x, gradient, dnl_lane_times(p, gradient, post->alpha));
    case DNL_ELU: return dnl_lane_elu_backward(p, gradient, x, post->alpha);
    case DNL_CLIP: return dnl_lane_clip_backward(p, gradient, x, post->alpha, post->beta);
    case DNL_HARDSIGMOID:
        return dnl_lane_clip_backward(p, dnl_lane_times(p, gradient, 1.0f / 6), x, -3, 3);
    case DNL_HARDSWISH: return dnl_lane_hardswish_backward(p, gradient, x);
    case DNL_ABS: return dnl_lane_abs_backward(p, gradient, x);
    case DNL_SQRT:
        return dnl_lane_div(p, gradient, dnl_lane_times(p, dnl_lane_unary(p, DNL_LANE_SQRT, x), 2));
    case DNL_LOG: return dnl_lane_div(p, gradient, x);
    default: return dnl_lane_mul(p, gradient, dnl_lane_slope(p, post, x));
    }
}

/* 1 if the comparison holds, else 0. */
static dnl_value dnl_lane_compare(dnl_program *p, dnl_value a, dnl_comparison test, dnl_value b)
{
    dnl_value one = dnl_lane_float(p, 1);
    return dnl_lane_select(p, a, test, b, one, dnl_lane_float(p, 0));
}

/* A min or max step keeps a NaN in b. This keeps one in a too. */
static dnl_value dnl_lane_extreme(dnl_program *p, dnl_lane_op op, dnl_value a, dnl_value b)
{
    return dnl_lane_select(p, a, DNL_IF_NE, a, a, dnl_lane_binary(p, op, a, b));
}

static dnl_value dnl_lane_sum(dnl_program *p, dnl_value x, float scale, dnl_value old)
{
    if (scale == 0)
        return x;
    if (scale == 1)
        return dnl_lane_add(p, x, old);
    return dnl_lane_fma(p, old, dnl_lane_float(p, scale), x);
}

/* Applies `post` to x. `operand` is in f32: the binary operand, the saved tensor, or for a sum
 * whose scale is not 0, what dst held. Otherwise it is DNL_NO_VALUE. */
DNL_COLD static dnl_value dnl_lane_post(dnl_program *p, const dnl_post *post, dnl_value x,
                                        dnl_value operand)
{
    if (post->derivative)
        return dnl_lane_backward(p, post, x, operand);
    switch (post->kind) {
    case DNL_ADD: return dnl_lane_add(p, x, operand);
    case DNL_SUB: return dnl_lane_sub(p, x, operand);
    case DNL_MUL: return dnl_lane_mul(p, x, operand);
    case DNL_DIV: return dnl_lane_div(p, x, operand);
    case DNL_MIN: return dnl_lane_extreme(p, DNL_LANE_MIN, x, operand);
    case DNL_MAX: return dnl_lane_extreme(p, DNL_LANE_MAX, x, operand);
    case DNL_PRELU: return dnl_lane_if_positive(p, x, x, dnl_lane_mul(p, x, operand));
    case DNL_EQ: return dnl_lane_compare(p, x, DNL_IF_EQ, operand);
    case DNL_NE: return dnl_lane_compare(p, x, DNL_IF_NE, operand);
    case DNL_LT: return dnl_lane_compare(p, x, DNL_IF_LT, operand);
    case DNL_LE: return dnl_lane_compare(p, x, DNL_IF_LE, operand);
    case DNL_GT: return dnl_lane_compare(p, operand, DNL_IF_LT, x);
    case DNL_GE: return dnl_lane_compare(p, operand, DNL_IF_LE, x);
    case DNL_SUM: return dnl_lane_sum(p, x, post->alpha, operand);
    default: return dnl_lane_activation(p, post, x);
    }
}

#endif

/* ================================================================================================
 * src/kernel/kernel.h
 * ============================================================================================= */

/* What a kernel is: the contract between the operations and the back ends.
 *
 * Every kernel walks a block of rows x cols elements, a register tile at a time. A method makes the
 * tile's values, and then a lane program, the epilogue, finishes and stores them:
 *
 *     for each tile of mr rows
 *         for each tile of nr columns
 *             tile = method(A, B)
 *             program(tile)
 *
 * With a product as the method that is a BRGEMM. With none it is a map, and a map into a layout
 * that suits the product is a pack. All strides here are in bytes, and may be zero or negative. */
#ifndef DNL_KERNEL_KERNEL_H
#define DNL_KERNEL_KERNEL_H

/* A slot numbers one of a kernel's operands. A program that has several stores must not change A or
 * B through another slot. */
enum {
    DNL_SLOT_A,
    DNL_SLOT_B,
    DNL_SLOT_PARTIAL, /* sums left by earlier calls: see `resumes` */
    DNL_SLOT_DST,
    DNL_SLOT_FREE, /* from here on they mean whatever the program loads */
    DNL_MAX_SLOTS = 28
};

typedef enum dnl_method {
    DNL_METHOD_MAP, /* the program's input is 0, and it loads what it needs */
    /* The input is the element of slot A, as a load of type format.a gives it. A's elements are
     * adjacent down each column. */
    DNL_METHOD_TRANSPOSE,
    DNL_METHOD_BROADCAST, /* a product with columns in the lanes: B's columns are adjacent */
    DNL_METHOD_DOT,       /* a product with k in the lanes: k is adjacent in both A and B */
    DNL_METHOD_TILES      /* a product on a matrix unit: B as for broadcast, k adjacent in A */
} dnl_method;

/* How a back end wants the operands of a product. Sums are s32 if these are integers, else f32. */
typedef struct dnl_format {
    dnl_type a, b;
    /* One multiply takes this many neighbours along k, which lie side by side in both operands. A
     * kernel's k is a multiple of it, padded with zeros, but see dnl_takes_ragged_k. */
    int group;
} dnl_format;

/* Where the element (row, col) of an operand lies. */
typedef struct dnl_layout {
    int64_t row, col;
    /* Each row has room for a whole number of vectors, and its columns are adjacent. A load may
     * then read the padding. A store must write it, with the program's result where every operand
     * that is not padded reads as zero. */
    bool padded;
} dnl_layout;

/* The numbers of rows that calls will bring, so that a generator leaves out the other tails. */
typedef enum dnl_row_counts {
    DNL_ROWS_ANY,    /* from 1 to `rows` */
    DNL_ROWS_BLOCKS, /* a multiple of mr, with or without the remainder of rows / mr */
    DNL_ROWS_EXACT   /* always `rows` */
} dnl_row_counts;

/* Where the terms A_i * B_i of a product are, relative to slots A and B. */
typedef enum dnl_batch_form {
    DNL_BATCH_SINGLE,  /* one term */
    DNL_BATCH_STRIDED, /* call.count terms, call.a_step and call.b_step apart */
    DNL_BATCH_LIST     /* call.count terms, with call.pairs[i] added to the slots as integers */
} dnl_batch_form;

/* In a product, with g = format.group, and with k counted in groups:
 *
 *     A[row][k]  is at  row * layout[A].row + k * layout[A].col
 *     B[k][col]  is at  k * layout[B].row + (col / nr) * b_panel + (col % nr) * layout[B].col
 *
 * and each holds g elements. So one description covers B in place (b_panel = nr * layout[B].col)
 * and B packed into panels (layout[B].row = nr * layout[B].col). */
typedef struct dnl_kernel_desc {
    dnl_method method;
    int64_t rows, cols; /* both at least 1 */
    dnl_row_counts row_counts;
    const dnl_program *program;
    dnl_layout layout[DNL_MAX_SLOTS];

    /* Products only, but for format.a. */
    dnl_format format;
    int mr, nr;      /* from the back end's own `tile` */
    int64_t k;       /* in elements; it may be 0 */
    int granule;     /* from the tile */
    int seed;        /* if not 0: the sums start from this slot, which has their type */
    int64_t b_panel; /* a multiple of nr */
    dnl_batch_form batch;
    /* The sum also takes in call.partials blocks of raw sums, partial_step apart in the partial
     * slot, whose layout is padded. */
    bool resumes;
    int64_t partial_step;
    /* If not 0, the kernel can pack B by itself, from a source of type format.b with adjacent
     * columns, and rows this far apart. Its first row of tiles then reads call.b_source, and fills
     * slot B for the rest. */
    int64_t b_source_row;
    bool interleaves_b; /* slot B is itself such a source, and nothing is packed */
    /* Above 0: call.ahead is set, and holds about this many bytes for each multiply-add. */
    double prefetch_rate;
    /* If not 0: each region stands for this many copies of itself, prefetch_gap apart, which are
     * fetched side by side. Memory is faster with several streams. */
    int prefetch_streams;
    int64_t prefetch_gap;
    bool turned;         /* as in dnl_product */
    bool output_is_near; /* so it needs no prefetching of its own */
    /* Copied from the tile. No element's bits may depend on where its tile lies, or on the other
     * rows that a call with DNL_ROWS_BLOCKS or DNL_ROWS_EXACT brings. */
    int chains;
} dnl_kernel_desc;

/* Memory that the caller will need soon. A list of these ends with a region of no rows. */
typedef struct dnl_region {
    const char *start;
    int64_t row_bytes, stride, rows;
} dnl_region;

/* A kernel's arguments. It reads only those that its description calls for. */
typedef struct dnl_call {
    int64_t rows;
    char *slot[DNL_MAX_SLOTS];
    int64_t count; /* it may be 0 */
    int64_t a_step, b_step;
    const dnl_pair *pairs;
    int64_t partials;
    const char *b_source;    /* null if B is packed already, as it must be for fewer than mr rows */
    const dnl_region *ahead; /* a hint: the kernel may prefetch these while it multiplies */
} dnl_call;

typedef struct dnl_kernel {
    void (*run)(const dnl_call *call, const void *state);
    const void *state;
} dnl_kernel;

static inline void dnl_call_kernel(const dnl_kernel *kernel, const dnl_call *call)
{
    kernel->run(call, kernel->state);
}

/* A product, as a back end sees it when it chooses a tile. */
typedef struct dnl_product {
    dnl_method method;
    dnl_type a, b; /* as the user stores them */
    int64_t m, n, k;
    bool any_rows;   /* m is only a maximum */
    bool may_narrow; /* f32 may be multiplied as bf16 */
    bool may_shift;  /* A may change between s8 and u8, by 128, which the caller makes up for */
    bool ungrouped;  /* floats are multiplied one by one, so that B need not be interleaved */
    bool b_in_rows;  /* B is live, and its columns are adjacent */
    /* Dst is adjacent down the columns, so each tile is transposed before its epilogue. It is woven
     * too if there are no gaps between the columns, and at most `woven_rows` rows. */
    bool turned, woven;
    int most_rows; /* if not 0, a tile of columns in the lanes should be no taller */
} dnl_product;

static dnl_product dnl_product_of(dnl_method method, dnl_type a, dnl_type b, int64_t m, int64_t n,
                                  int64_t k)
{
    dnl_product product = {method, a,     b,     m,     n,     k,     false,
                           false,  false, false, false, false, false, 0};
    return product;
}

static inline bool dnl_sums_integers(const dnl_product *p)
{
    return dnl_is_integer(p->a) && dnl_is_integer(p->b);
}

/* Whether the product may be done in bf16: every 8-bit value is exact in it. */
DNL_MAYBE_UNUSED static inline bool dnl_suits_bf16(const dnl_product *p)
{
    if (p->a == DNL_F32 || p->b == DNL_F32)
        return p->may_narrow;
    return p->a != DNL_F16 && p->b != DNL_F16;
}

typedef struct dnl_tile {
    dnl_format format;
    int mr, nr; /* nr is a multiple of the back end's lanes */
    /* If not 0: a kernel's k is a multiple of this, rather than just of the group. */
    int granule;
    int chains;    /* the independent partial sums that a tile keeps for each element */
    bool seeds;    /* its kernels take a `seed` */
    bool packs_b;  /* and a `b_source_row` or `interleaves_b`, for a single term */
    double cycles; /* an estimate for the whole product, with its operands in cache */
} dnl_tile;

static inline int dnl_granule(const dnl_tile *tile)
{
    return tile->granule ? tile->granule : tile->format.group;
}

/* Whether its kernels take a k that ends within a group, in factors that end there too. A line of A
 * must then have a whole group before its end, unless its layout is padded. */
static inline bool dnl_takes_ragged_k(const dnl_tile *tile)
{
    return !tile->granule && tile->format.a != DNL_S16;
}

static void dnl_use_tile(dnl_kernel_desc *desc, const dnl_tile *tile)
{
    desc->format = tile->format;
    desc->mr = tile->mr;
    desc->nr = tile->nr;
    desc->granule = dnl_granule(tile);
    desc->chains = tile->chains;
}

/* One instance builds the kernels of one op. */
typedef struct dnl_backend dnl_backend;
struct dnl_backend {
    dnl_isa isa;
    int lanes;        /* 32-bit lanes in a vector: the unit of padded layouts, and at least 4 */
    int live_values;  /* the most that a lane program may hold at once: at least 12 */
    bool rounds_bf16; /* it can store DNL_ROUNDED_BF16 */
    int near_stride;  /* words up to this many bytes apart are moved several at a time */
    int woven_rows;   /* see dnl_product; if 0, no product may be turned */
    const dnl_cpu *cpu;
    dnl_arena *arena; /* for whatever must last as long as the kernels */
    /* Fills in a tile that starts as zeros. Returns false if the back end does not do this product
     * by this method. It must do every one by DNL_METHOD_BROADCAST. */
    bool (*tile)(const dnl_backend *self, const dnl_product *product, dnl_tile *tile);
    /* Keeps nothing that `desc` points to. `kernel` must not move, and may be called once the back
     * end has finished. Failure is sticky: see arena->failed. */
    void (*build)(dnl_backend *self, const dnl_kernel_desc *desc, dnl_kernel *kernel);
};

#endif

/* ================================================================================================
 * src/portable/vector.h
 * ============================================================================================= */

/* The portable back end's vector, and the few things that it can do.
 *
 * On x86 the hot loops are compiled twice, for the build's own target and for AVX2. Each is written
 * once, as a DNL_INLINE body with an `avx2` parameter, and two wrappers make that a constant.
 *
 * Single instructions are in assembly wherever C cannot ask for them: whether a * b + c is fused is
 * up to the user's flags, and the headers of intrinsics take longer to compile than all of this
 * back end. */
#ifndef DNL_PORTABLE_VECTOR_H
#define DNL_PORTABLE_VECTOR_H

/* Tests define this as 0, to try the code that other compilers get. */
#ifndef DNL_GNU_VECTORS
#if DNL_GNU_C && (defined(__SSE2__) || defined(__ARM_NEON) || defined(__wasm_simd128__))
#define DNL_GNU_VECTORS 1
#else
#define DNL_GNU_VECTORS 0
#endif
#endif

/* gcc for Windows spills AVX registers to a stack that it has not aligned for them. */
#if DNL_GNU_VECTORS && DNL_X86_64 && (defined(__clang__) || !defined(_WIN32))
#define DNL_PORTABLE_AVX2 1
#define DNL_FOR_AVX2 __attribute__((target("avx2,fma,f16c")))
#else
#define DNL_PORTABLE_AVX2 0
#endif

#if DNL_GNU_VECTORS && defined(__AARCH64EL__)
#define DNL_NEON 1
#else
#define DNL_NEON 0
#endif

/* Under a sanitizer, every copy of a loop takes long to compile and none is fast. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define DNL_SANITIZED
#elif defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer) || \
    __has_feature(undefined_behavior_sanitizer)
#define DNL_SANITIZED
#endif
#endif

#if DNL_GNU_C && defined(__OPTIMIZE__) && !defined(DNL_SANITIZED)
#define DNL_SPECIALIZES 1
#define DNL_INLINE static inline __attribute__((always_inline))
#elif defined(_MSC_VER)
#define DNL_SPECIALIZES 0
#define DNL_INLINE static __forceinline
#else
#define DNL_SPECIALIZES 0
#define DNL_INLINE static inline
#endif

/* Keeps the copy for the build's own target out of its caller, which AVX2 runs too. */
#if DNL_GNU_C
#define DNL_FOR_BASELINE __attribute__((noinline))
#else
#define DNL_FOR_BASELINE
#endif

/* Arrays of vectors stay in registers only if every loop over them is unrolled. */
#if DNL_SPECIALIZES && defined(__clang__)
#define DNL_UNROLL _Pragma("clang loop unroll(full)")
#elif DNL_SPECIALIZES && __GNUC__ >= 8
#define DNL_UNROLL _Pragma("GCC unroll 12")
#else
#define DNL_UNROLL
#endif

/* ---- Four lanes ------------------------------------------------------------------------------ */

#if DNL_GNU_VECTORS
typedef float dnl_f32x4 __attribute__((vector_size(16)));
typedef float dnl_loose_f32x4 __attribute__((vector_size(16), aligned(1), may_alias));
typedef uint32_t dnl_u32x4 __attribute__((vector_size(16)));
typedef short dnl_s16x8 __attribute__((vector_size(16)));
#else
typedef float dnl_f32x4[4];
typedef uint32_t dnl_u32x4[4];
#endif

typedef struct dnl_quad {
    dnl_f32x4 lane; /* or the bits of integers */
} dnl_quad;

DNL_INLINE void dnl_quad_load(dnl_quad *quad, const char *from)
{
#if DNL_GNU_VECTORS
    quad->lane = *(const dnl_loose_f32x4 *)from;
#else
    memcpy(quad, from, sizeof *quad);
#endif
}

DNL_INLINE void dnl_quad_store(char *to, const dnl_quad *quad)
{
#if DNL_GNU_VECTORS
    *(dnl_loose_f32x4 *)to = quad->lane;
#else
    memcpy(to, quad, sizeof *quad);
#endif
}

DNL_INLINE void dnl_quad_splat(dnl_quad *quad, uint32_t bits)
{
    dnl_u32x4 all = {bits, bits, bits, bits};
    memcpy(&quad->lane, &all, sizeof all);
}

DNL_INLINE void dnl_quad_mask(dnl_quad *quad, const dnl_quad *mask)
{
#if DNL_GNU_VECTORS
    quad->lane = (dnl_f32x4)((dnl_u32x4)quad->lane & (dnl_u32x4)mask->lane);
#else
    for (int i = 0; i < 16; i++)
        ((unsigned char *)quad)[i] &= ((const unsigned char *)mask)[i];
#endif
}

DNL_INLINE void dnl_quad_multiply_add(dnl_quad *sum, const dnl_quad *a, const dnl_quad *b)
{
#if DNL_NEON
    __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum->lane) : "w"(a->lane), "w"(b->lane));
#elif DNL_GNU_VECTORS
    sum->lane += a->lane * b->lane;
#else
    for (int i = 0; i < 4; i++)
        sum->lane[i] += a->lane[i] * b->lane[i];
#endif
}

/* The same, where all of a's lanes are equal. NEON then needs only one of them. */
DNL_INLINE void dnl_quad_scale_add(dnl_quad *sum, const dnl_quad *a, const dnl_quad *b)
{
#if DNL_NEON
    __asm__("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum->lane) : "w"(b->lane), "w"(a->lane[0]));
#else
    dnl_quad_multiply_add(sum, a, b);
#endif
}

/* Each lane is a pair of s16, the same throughout a. Both products go into the lane's s32 sum. */
DNL_INLINE void dnl_quad_multiply_pairs(dnl_quad *sum, const dnl_quad *a, const dnl_quad *b)
{
#if DNL_GNU_VECTORS && defined(__SSE2__)
    dnl_u32x4 both = (dnl_u32x4)__builtin_ia32_pmaddwd128((dnl_s16x8)a->lane, (dnl_s16x8)b->lane);
    __asm__("paddd {%1, %0|%0, %1}" : "+x"(sum->lane) : "x"(both));
#elif DNL_GNU_VECTORS && defined(__wasm_simd128__)
    dnl_u32x4 both =
        (dnl_u32x4)__builtin_wasm_dot_s_i32x4_i16x8((dnl_s16x8)a->lane, (dnl_s16x8)b->lane);
    sum->lane = (dnl_f32x4)((dnl_u32x4)sum->lane + both);
#elif DNL_NEON
    /* The first of each of b's pairs goes to the low half. A tile does this once for all rows. */
    const dnl_u32x4 order = {0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A};
    dnl_f32x4 halves;
    __asm__("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(halves) : "w"(b->lane), "w"(order));
    __asm__("smlal %0.4s, %1.4h, %2.h[0]" : "+w"(sum->lane) : "w"(halves), "x"(a->lane));
    __asm__("smlal2 %0.4s, %1.8h, %2.h[1]" : "+w"(sum->lane) : "w"(halves), "x"(a->lane));
#ifndef __clang__
    __asm__ __volatile__("" : "+w"(sum->lane)); /* or gcc loads all of A first, and spills it */
#endif
#else
    int16_t x[8], y[8];
    uint32_t total[4];
    memcpy(x, a, sizeof x);
    memcpy(y, b, sizeof y);
    memcpy(total, sum, sizeof total);
    for (int i = 0; i < 4; i++)
        total[i] += (uint32_t)(x[2 * i] * y[2 * i]) + (uint32_t)(x[2 * i + 1] * y[2 * i + 1]);
    memcpy(sum, total, sizeof total);
#endif
}

/* Alternates the lanes of a and b: those of their first halves, or of their second. */
DNL_INLINE void dnl_quad_interleave(dnl_quad *to, const dnl_quad *a, const dnl_quad *b, bool second)
{
#if DNL_GNU_VECTORS && defined(__clang__)
    to->lane = second ? __builtin_shufflevector(a->lane, b->lane, 2, 6, 3, 7)
                      : __builtin_shufflevector(a->lane, b->lane, 0, 4, 1, 5);
#elif DNL_GNU_VECTORS
    const dnl_u32x4 low = {0, 4, 1, 5}, high = {2, 6, 3, 7};
    to->lane = __builtin_shuffle(a->lane, b->lane, second ? high : low);
#else
    for (int i = 0; i < 4; i++)
        memcpy(&to->lane[i], &(i % 2 ? b : a)->lane[2 * second + i / 2], 4);
#endif
}

/* 4 x 4 lanes, by interleaving each row with the one two further on, twice. */
DNL_INLINE void dnl_transpose_quads(char *to, int64_t to_row, const char *from, int64_t from_row)
{
    dnl_quad rows[4], mixed[4];
    DNL_UNROLL
    for (int i = 0; i < 4; i++)
        dnl_quad_load(&rows[i], from + i * from_row);
    DNL_UNROLL
    for (int i = 0; i < 4; i++)
        dnl_quad_interleave(&mixed[i], &rows[i / 2], &rows[i / 2 + 2], i % 2);
    DNL_UNROLL
    for (int i = 0; i < 4; i++) {
        dnl_quad_interleave(&rows[i], &mixed[i / 2], &mixed[i / 2 + 2], i % 2);
        dnl_quad_store(to + i * to_row, &rows[i]);
    }
}

/* ---- A vector -------------------------------------------------------------------------------- */

/* Tiles are sized for 16 vectors. ARM64 has 32 registers, so there a vector is two of them. */
enum { DNL_QUADS = DNL_NEON ? 2 : 1, DNL_MOST_LANES = 8 };

#if DNL_PORTABLE_AVX2
typedef float dnl_f32x8 __attribute__((vector_size(32)));
typedef float dnl_loose_f32x8 __attribute__((vector_size(32), aligned(1), may_alias));
typedef uint32_t dnl_u32x8 __attribute__((vector_size(32)));
#endif

/* Each compiled copy of a loop uses only one of the members. */
typedef struct dnl_vector {
    dnl_quad quad[DNL_QUADS];
#if DNL_PORTABLE_AVX2
    dnl_f32x8 ymm;
#endif
} dnl_vector;

#if DNL_PORTABLE_AVX2
/* Hands the work of a DNL_INLINE body to a DNL_FOR_AVX2 function. */
#define DNL_IF_AVX2(avx2, call) \
    if (avx2) { \
        call; \
        return; \
    }

DNL_FOR_AVX2 static inline void dnl_ymm_load(dnl_vector *v, const char *from)
{
    v->ymm = *(const dnl_loose_f32x8 *)from;
}

DNL_FOR_AVX2 static inline void dnl_ymm_store(char *to, const dnl_vector *v)
{
    *(dnl_loose_f32x8 *)to = v->ymm;
}

DNL_FOR_AVX2 static inline void dnl_ymm_splat(dnl_vector *v, uint32_t bits)
{
    dnl_u32x8 all = {bits, bits, bits, bits, bits, bits, bits, bits};
    v->ymm = (dnl_f32x8)all;
}

DNL_FOR_AVX2 static inline void dnl_ymm_multiply_add(dnl_vector *sum, const dnl_vector *a,
                                                     const dnl_vector *b, bool pairs)
{
    dnl_f32x8 total = sum->ymm, both;
    if (pairs)
        __asm__("vpmaddwd {%3, %2, %1|%1, %2, %3}\n\tvpaddd {%1, %0, %0|%0, %0, %1}"
                : "+x"(total), "=&x"(both)
                : "x"(a->ymm), "x"(b->ymm));
    else
        __asm__("vfmadd231ps {%2, %1, %0|%0, %1, %2}" : "+x"(total) : "x"(a->ymm), "x"(b->ymm));
    sum->ymm = total;
}

DNL_FOR_AVX2 static inline void dnl_ymm_mask(dnl_vector *v, const dnl_vector *mask)
{
    v->ymm = (dnl_f32x8)((dnl_u32x8)v->ymm & (dnl_u32x8)mask->ymm);
}
#else
#define DNL_IF_AVX2(avx2, call) (void)(avx2);
#endif

DNL_INLINE int dnl_vector_lanes(bool avx2)
{
    return avx2 ? 8 : 4 * DNL_QUADS;
}

DNL_INLINE void dnl_vector_load(dnl_vector *v, const char *from, bool avx2)
{
    DNL_IF_AVX2(avx2, dnl_ymm_load(v, from))
    DNL_UNROLL
    for (int i = 0; i < DNL_QUADS; i++)
        dnl_quad_load(&v->quad[i], from + 16 * i);
}

DNL_INLINE void dnl_vector_store(char *to, const dnl_vector *v, bool avx2)
{
    DNL_IF_AVX2(avx2, dnl_ymm_store(to, v))
    DNL_UNROLL
    for (int i = 0; i < DNL_QUADS; i++)
        dnl_quad_store(to + 16 * i, &v->quad[i]);
}

DNL_INLINE void dnl_vector_splat(dnl_vector *v, uint32_t bits, bool avx2)
{
    DNL_IF_AVX2(avx2, dnl_ymm_splat(v, bits))
    DNL_UNROLL
    for (int i = 0; i < DNL_QUADS; i++)
        dnl_quad_splat(&v->quad[i], bits);
}

DNL_INLINE void dnl_vector_mask(dnl_vector *v, const dnl_vector *mask, bool avx2)
{
    DNL_IF_AVX2(avx2, dnl_ymm_mask(v, mask))
    DNL_UNROLL
    for (int i = 0; i < DNL_QUADS; i++)
        dnl_quad_mask(&v->quad[i], &mask->quad[i]);
}

/* sum += a * b, on floats. */
DNL_INLINE void dnl_vector_multiply_add(dnl_vector *sum, const dnl_vector *a, const dnl_vector *b,
                                        bool avx2)
{
    DNL_IF_AVX2(avx2, dnl_ymm_multiply_add(sum, a, b, false))
    DNL_UNROLL
    for (int i = 0; i < DNL_QUADS; i++)
        dnl_quad_multiply_add(&sum->quad[i], &a->quad[i], &b->quad[i]);
}

/* The same where `a` is the bits of one lane, on floats or on pairs of s16. */
DNL_INLINE void dnl_vector_scale_add(dnl_vector *sum, uint32_t a, const dnl_vector *b, bool pairs,
                                     bool avx2)
{
    dnl_vector all;
    dnl_vector_splat(&all, a, avx2);
    DNL_IF_AVX2(avx2, dnl_ymm_multiply_add(sum, &all, b, pairs))
    DNL_UNROLL
    for (int i = 0; i < DNL_QUADS; i++) {
        if (pairs)
            dnl_quad_multiply_pairs(&sum->quad[i], &all.quad[i], &b->quad[i]);
        else
            dnl_quad_scale_add(&sum->quad[i], &all.quad[i], &b->quad[i]);
    }
}

#endif

/* ================================================================================================
 * src/portable/scalar.h
 * ============================================================================================= */

/* What a lane program's steps do to one lane, where C has no operator for it.
 *
 * Everything is done on the bits, so that -ffast-math cannot change the treatment of NaN, and
 * without branches, so that it vectorizes. */
#ifndef DNL_PORTABLE_SCALAR_H
#define DNL_PORTABLE_SCALAR_H

#if (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__) || defined(__FAST_MATH__) || \
    defined(_M_FP_FAST)
#define DNL_FAST_MATH 1
#else
#define DNL_FAST_MATH 0
#endif

DNL_INLINE uint32_t dnl_pick(bool condition, uint32_t then, uint32_t otherwise)
{
    uint32_t mask = 0 - (uint32_t)condition;
    return (then & mask) | (otherwise & ~mask);
}

/* The bits of |x|, which sort as the numbers do, with NaN above infinity. */
DNL_INLINE int32_t dnl_magnitude(uint32_t x)
{
    return (int32_t)(x & ~DNL_F32_SIGN);
}

DNL_INLINE bool dnl_scalar_compare(uint32_t a, dnl_comparison test, uint32_t b)
{
    float x = dnl_as_float(a), y = dnl_as_float(b);
    bool holds = test == DNL_IF_LT ? x < y : test == DNL_IF_LE ? x <= y : x == y;
    uint32_t larger = dnl_magnitude(a) > dnl_magnitude(b) ? dnl_magnitude(a) : dnl_magnitude(b);
    return holds & (larger <= (DNL_FAST_MATH ? DNL_F32_INFINITY : UINT32_MAX));
}

DNL_INLINE uint32_t dnl_scalar_fma(uint32_t a, uint32_t b, uint32_t c)
{
    float x = dnl_as_float(a), y = dnl_as_float(b), z = dnl_as_float(c);
#if DNL_NEON && defined(__OPTIMIZE__)
    return dnl_float_bits(__builtin_fmaf(x, y, z));
#else
    return dnl_float_bits((float)((double)x * (double)y + (double)z));
#endif
}

DNL_INLINE uint32_t dnl_scalar_divide(uint32_t a, uint32_t b)
{
#if DNL_FAST_MATH && defined(__SSE2__)
    volatile /* as a vector it would become an estimate, and 1 / infinity would be NaN */
#endif
        float quotient = dnl_as_float(a) / dnl_as_float(b);
    return dnl_float_bits(quotient);
}

/* sqrtf would need libm, to set errno. */
DNL_INLINE uint32_t dnl_scalar_sqrt(uint32_t a)
{
    float x = dnl_as_float(a);
#if DNL_NEON
    __asm__("fsqrt %s0, %s0" : "+w"(x));
    return dnl_float_bits(x);
#else
    /* Halving the exponent is within 7%, and each of Heron's steps doubles the right digits. */
    double square = x, root;
    uint64_t guess;
    memcpy(&guess, &square, sizeof guess);
    guess = (guess >> 1) + ((uint64_t)1023 << 51);
    memcpy(&root, &guess, sizeof root);
    for (int i = 0; i < 4; i++)
        root = (root + square / root) / 2;
    bool is_own_root = dnl_scalar_compare(a, DNL_IF_EQ, 0) | (a == DNL_F32_INFINITY);
    return dnl_pick(is_own_root, a,
                    dnl_pick(a > DNL_F32_INFINITY, DNL_F32_NAN, dnl_float_bits((float)root)));
#endif
}

/* For 0 <= x < 2^23. Truncation and the subtraction are exact, so the mode does not matter. */
DNL_INLINE int32_t dnl_nearest_even(float x)
{
    int32_t whole = (int32_t)x;
    int32_t fraction = dnl_magnitude(dnl_float_bits(x - (float)whole));
    return whole + (fraction + (whole & 1) > 0x3F000000); /* the bits of one half */
}

DNL_INLINE uint32_t dnl_scalar_round(uint32_t a)
{
    bool rounds = dnl_magnitude(a) < 0x4B000000; /* from 2^23 on, every float is whole */
    int32_t whole = dnl_nearest_even(dnl_as_float(dnl_pick(rounds, a & ~DNL_F32_SIGN, 0)));
    return dnl_pick(rounds, dnl_float_bits((float)whole) | (a & DNL_F32_SIGN), a);
}

DNL_INLINE uint32_t dnl_scalar_to_int(uint32_t a)
{
    const uint32_t lowest = 0xCF000000; /* -2^31 */
    return (uint32_t)(int32_t)dnl_as_float(dnl_pick(dnl_magnitude(a) < 0x4F000000, a, lowest));
}

enum { DNL_F16_REBIAS = (127 - 15) << 23 };

DNL_INLINE uint32_t dnl_scalar_from_f16(uint32_t a)
{
    int32_t size = (int32_t)(a & 0x7FFF);
    uint32_t subnormal = dnl_float_bits((float)size * (1.0f / (1 << 24)));
    uint32_t normal = ((uint32_t)size << 13) + DNL_F16_REBIAS;
    normal |= dnl_pick(size >= 0x7C00, DNL_F32_INFINITY, 0);
    return dnl_pick(size < 0x400, subnormal, normal) | (a & 0x8000) << 16;
}

DNL_INLINE uint32_t dnl_scalar_to_f16(uint32_t a)
{
    int32_t size = dnl_magnitude(a);
    bool tiny = size < 0x38800000; /* below 2^-14, an f16 counts units of 2^-24 */
    int32_t units = dnl_nearest_even(dnl_as_float(dnl_pick(tiny, (uint32_t)size + (24 << 23), 0)));
    uint32_t normal = ((uint32_t)size - DNL_F16_REBIAS + 0xFFF + (a >> 13 & 1)) >> 13;
    uint32_t huge = dnl_pick(size > (int32_t)DNL_F32_INFINITY, 0x7E00 | (a >> 13 & 0x3FF), 0x7C00);
    uint32_t half = dnl_pick(tiny, (uint32_t)units, dnl_pick(size < 0x47800000, normal, huge));
    return half | (a >> 16 & 0x8000);
}

#endif

/* ================================================================================================
 * src/portable/arithmetic.h
 * ============================================================================================= */

/* The steps of lane programs that compute, each as a loop over a block of lanes.
 *
 * A step reads memory and writes memory, so -ffast-math finds nothing to reorder or fuse. */
#ifndef DNL_PORTABLE_ARITHMETIC_H
#define DNL_PORTABLE_ARITHMETIC_H

/* Steps work on whole chunks. A constant is one chunk that is read again and again. */
enum { DNL_CHUNK_LOG2 = 5, DNL_CHUNK = 1 << DNL_CHUNK_LOG2 };

/* A value, or the room for one. */
typedef struct dnl_chunks {
    uint32_t *first;
    ptrdiff_t step; /* bytes from one to the next */
} dnl_chunks;

/* The parameters of the functions below, and the arguments for them from an array of the result and
 * four inputs. Compilers heed `restrict` only on parameters. */
#define DNL_LANES_OF_STEP \
    uint32_t *__restrict out, const uint32_t *__restrict a, const uint32_t *__restrict b, \
        const uint32_t *__restrict c, const uint32_t *__restrict d, const dnl_chunks *at, \
        int64_t chunks
#define DNL_LANES_AT(at, chunks) \
    at[0].first, at[1].first, at[2].first, at[3].first, at[4].first, at, chunks

#define DNL_ADVANCE(lanes, index) lanes = (uint32_t *)(void *)((char *)lanes + at[index].step)

/* Runs a statement on `out`, a, b, c and d at every `stride`th index i of each chunk. */
#define DNL_EACH(stride, unrolling, statement) \
    do { \
        unrolling for (int i = 0; i < DNL_CHUNK; i += stride) \
        { \
            statement; \
        } \
        DNL_ADVANCE(out, 0), DNL_ADVANCE(a, 1), DNL_ADVANCE(b, 2), DNL_ADVANCE(c, 3), \
            DNL_ADVANCE(d, 4); \
    } while (--chunks > 0)

#define DNL_EACH_LANE(bits) DNL_EACH(1, DNL_UNROLL_LANES, out[i] = (bits))
#define DNL_EACH_FLOAT(op) DNL_EACH_LANE(dnl_float_bits(dnl_as_float(a[i]) op dnl_as_float(b[i])))
#define DNL_EACH_CHOICE(x, test, y, then, otherwise) \
    DNL_EACH_LANE(dnl_pick(dnl_scalar_compare(x[i], test, y[i]), then[i], otherwise[i]))

/* clang would write out every chunk, which on x86 is mostly for processors without AVX2. */
#if DNL_SPECIALIZES && defined(__clang__) && DNL_PORTABLE_AVX2
#define DNL_UNROLL_LANES _Pragma("clang loop unroll(disable) interleave_count(2)")
#elif DNL_SPECIALIZES && !defined(__clang__) && __GNUC__ >= 8
#define DNL_UNROLL_LANES _Pragma("GCC unroll 4")
#else
#define DNL_UNROLL_LANES
#endif

/* The steps that activations and cells are made of. */
static inline bool dnl_is_common_step(dnl_lane_op op)
{
    return (op >= DNL_LANE_ADD && op <= DNL_LANE_FNMA) || op == DNL_LANE_AND || op == DNL_LANE_SHL;
}

#if DNL_PORTABLE_AVX2
/* One instruction on eight lanes: %0 is the result, %1 is a and %2 is b. A `role` of "+x" starts
 * the result as c, and "=x" does not. */
#define DNL_YMM(role, instruction) \
    { \
        dnl_f32x8 result = *(const dnl_loose_f32x8 *)(c + i); \
        __asm__(instruction \
                : role(result) \
                : "x"(*(const dnl_loose_f32x8 *)(a + i)), "m"(*(const dnl_loose_f32x8 *)(b + i))); \
        *(dnl_loose_f32x8 *)(out + i) = result; \
    }
#define DNL_EACH_YMM(role, instruction) DNL_EACH(8, DNL_UNROLL, DNL_YMM(role, instruction))
#define DNL_ON_A(name) DNL_EACH_YMM("=x", name " {%1, %0|%0, %1}")
#define DNL_ON_A_B(role, name) \
    DNL_EACH(8, DNL_UNROLL, \
             DNL_YMM(role, name \
                     " {%2, %1, %0|%0, %1, %2}") if (DNL_RARELY(i == last && i + 8 < DNL_CHUNK && \
                                                                chunks == 1)) return true)

/* Does a common step, or returns false. In the last chunk, it stops after the vector at `last`. */
DNL_FOR_AVX2 DNL_INLINE bool dnl_ymm_common_step(dnl_lane_op op, int last, DNL_LANES_OF_STEP)
{
    switch (op) {
    case DNL_LANE_ADD: DNL_ON_A_B("=x", "vaddps"); break;
    case DNL_LANE_SUB: DNL_ON_A_B("=x", "vsubps"); break;
    case DNL_LANE_MUL: DNL_ON_A_B("=x", "vmulps"); break;
    case DNL_LANE_DIV: DNL_ON_A_B("=x", "vdivps"); break;
    case DNL_LANE_MIN: DNL_ON_A_B("=x", "vminps"); break;
    case DNL_LANE_MAX: DNL_ON_A_B("=x", "vmaxps"); break;
    case DNL_LANE_FMA: DNL_ON_A_B("+x", "vfmadd231ps"); break;
    case DNL_LANE_FNMA: DNL_ON_A_B("+x", "vfnmadd231ps"); break;
    case DNL_LANE_AND: DNL_ON_A_B("=x", "vandps"); break;
    case DNL_LANE_SHL: DNL_ON_A_B("=x", "vpsllvd"); break;
    default: return false;
    }
    return true;
}

/* The other steps that AVX2 has an instruction for, and C has no word for. */
DNL_FOR_AVX2 static void dnl_compute_by_instruction(dnl_lane_op op, DNL_LANES_OF_STEP)
{
    switch (op) {
    case DNL_LANE_SQRT: DNL_ON_A("vsqrtps"); break;
    case DNL_LANE_ROUND: DNL_EACH_YMM("=x", "vroundps {$8, %1, %0|%0, %1, 8}"); break;
    case DNL_LANE_TO_INT: DNL_ON_A("vcvttps2dq"); break;
    case DNL_LANE_FROM_F16:
        DNL_EACH_YMM("=x", "vpackusdw {%1, %1, %0|%0, %1, %1}\n\t"
                           "vpermq {$8, %0, %0|%0, %0, 8}\n\t"
                           "vcvtph2ps {%x0, %0|%0, %x0}");
        break;
    case DNL_LANE_TO_F16:
        DNL_EACH_YMM("=x", "vcvtps2ph {$0, %1, %x0|%x0, %1, 0}\n\t"
                           "vpmovzxwd {%x0, %0|%0, %x0}");
        break;
    default: break;
    }
}
#endif

/* The same two without those instructions. */
DNL_INLINE bool dnl_common_step(dnl_lane_op op, int imm, DNL_LANES_OF_STEP)
{
    switch (op) {
    case DNL_LANE_ADD: DNL_EACH_FLOAT(+); break;
    case DNL_LANE_SUB: DNL_EACH_FLOAT(-); break;
    case DNL_LANE_MUL: DNL_EACH_FLOAT(*); break;
    case DNL_LANE_DIV: DNL_EACH_LANE(dnl_scalar_divide(a[i], b[i])); break;
    case DNL_LANE_MIN: DNL_EACH_CHOICE(a, DNL_IF_LT, b, a, b); break;
    case DNL_LANE_MAX: DNL_EACH_CHOICE(b, DNL_IF_LT, a, a, b); break;
    case DNL_LANE_FMA: DNL_EACH_LANE(dnl_scalar_fma(a[i], b[i], c[i])); break;
    case DNL_LANE_FNMA: DNL_EACH_LANE(dnl_scalar_fma(a[i] ^ DNL_F32_SIGN, b[i], c[i])); break;
    case DNL_LANE_AND: DNL_EACH_LANE(a[i] & b[i]); break;
    case DNL_LANE_SHL: DNL_EACH_LANE(a[i] << imm); break;
    default: return false;
    }
    return true;
}

DNL_INLINE void dnl_compute_by_hand(dnl_lane_op op, DNL_LANES_OF_STEP)
{
    switch (op) {
    case DNL_LANE_SQRT: DNL_EACH_LANE(dnl_scalar_sqrt(a[i])); break;
    case DNL_LANE_ROUND: DNL_EACH_LANE(dnl_scalar_round(a[i])); break;
    case DNL_LANE_TO_INT: DNL_EACH_LANE(dnl_scalar_to_int(a[i])); break;
    case DNL_LANE_FROM_F16: DNL_EACH_LANE(dnl_scalar_from_f16(a[i])); break;
    case DNL_LANE_TO_F16: DNL_EACH_LANE(dnl_scalar_to_f16(a[i])); break;
    default: break;
    }
}

/* The rest, which C can say. It returns false for those above. */
DNL_INLINE bool dnl_compute_plainly(dnl_lane_op op, int imm, DNL_LANES_OF_STEP)
{
    switch (op) {
    case DNL_LANE_CONSTANT: DNL_EACH_LANE(a[i]); break;
    case DNL_LANE_SELECT:
        switch (imm) {
        case DNL_IF_EQ: DNL_EACH_CHOICE(a, DNL_IF_EQ, b, c, d); break;
        case DNL_IF_NE: DNL_EACH_CHOICE(a, DNL_IF_EQ, b, d, c); break;
        case DNL_IF_LT: DNL_EACH_CHOICE(a, DNL_IF_LT, b, c, d); break;
        default: DNL_EACH_CHOICE(a, DNL_IF_LE, b, c, d); break;
        }
        break;
    case DNL_LANE_OR: DNL_EACH_LANE(a[i] | b[i]); break;
    case DNL_LANE_XOR: DNL_EACH_LANE(a[i] ^ b[i]); break;
    case DNL_LANE_IADD: DNL_EACH_LANE(a[i] + b[i]); break;
    case DNL_LANE_ISUB: DNL_EACH_LANE(a[i] - b[i]); break;
    case DNL_LANE_IMUL: DNL_EACH_LANE(a[i] * b[i]); break;
    case DNL_LANE_IMIN: DNL_EACH_LANE(dnl_pick((int32_t)a[i] < (int32_t)b[i], a[i], b[i])); break;
    case DNL_LANE_IMAX: DNL_EACH_LANE(dnl_pick((int32_t)a[i] > (int32_t)b[i], a[i], b[i])); break;
    case DNL_LANE_SHR: DNL_EACH_LANE(a[i] >> imm); break;
    case DNL_LANE_SAR: DNL_EACH_LANE((uint32_t)((int32_t)a[i] >> imm)); break;
    case DNL_LANE_TO_FLOAT: DNL_EACH_LANE(dnl_float_bits((float)(int32_t)a[i])); break;
    default: return false;
    }
    return true;
}

#endif

/* ================================================================================================
 * src/portable/move.h
 * ============================================================================================= */

/* Moving a block of elements between two layouts: the loads and stores of lane programs. */
#ifndef DNL_PORTABLE_MOVE_H
#define DNL_PORTABLE_MOVE_H

/* The interpreter's loops are plain C with fixed counts, which compilers vectorize at -O2. gcc does
 * so unasked only from version 12. */
#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ < 12 && defined(__OPTIMIZE__)
#define DNL_VECTORIZE __attribute__((optimize("tree-vectorize")))
#else
#define DNL_VECTORIZE
#endif

/* Elements in memory, with strides in bytes. */
typedef struct dnl_grid {
    char *start;
    int64_t row, col;
} dnl_grid;

/* At least one side has 32-bit elements. A narrow one is extended or cut as DNL_LANE_LOAD and
 * DNL_LANE_STORE say. */
typedef struct dnl_move {
    dnl_grid to, from;
    int to_size, from_size;
    bool is_signed;
    int64_t rows, cols;
} dnl_move;

DNL_INLINE uint32_t dnl_read_lane(const char *from, int size, bool is_signed)
{
    uint32_t lane;
    if (size == 4) {
        memcpy(&lane, from, 4);
    } else if (size == 2) {
        int16_t half;
        memcpy(&half, from, 2);
        lane = is_signed ? (uint32_t)half : (uint16_t)half;
    } else {
        lane = is_signed ? (uint32_t)(*(const signed char *)from) : *(const unsigned char *)from;
    }
    return lane;
}

DNL_INLINE void dnl_write_lane(char *to, int size, uint32_t lane)
{
    uint16_t half = (uint16_t)lane;
    if (size == 4)
        memcpy(to, &lane, 4);
    else if (size == 2)
        memcpy(to, &half, 2);
    else
        *(unsigned char *)to = (unsigned char)lane;
}

enum { DNL_RESIZE_RUN = 16 }; /* the bytes in the narrowest vector */

DNL_INLINE void dnl_resize_run(char *__restrict to, int to_size, const char *__restrict from,
                               int from_size, bool is_signed)
{
    for (int i = 0; i < DNL_RESIZE_RUN; i++)
        dnl_write_lane(to + i * to_size, to_size,
                       dnl_read_lane(from + i * from_size, from_size, is_signed));
}

/* Adjacent 32-bit elements, at least a vector of them in each row. It takes two vectors at a time,
 * which is a row of a panel. At the end of a row, vectors overlap. */
DNL_INLINE void dnl_copy_vectors(dnl_grid to, dnl_grid from, int64_t rows, int64_t cols, bool avx2)
{
    const int64_t vector = 4 * dnl_vector_lanes(avx2), bytes = 4 * cols;
    const int64_t second = dnl_min(vector, bytes - vector), last = bytes - vector - second;
    DNL_ROLLED
    for (int64_t row = 0; row < rows; row++) {
        char *target = to.start + row * to.row;
        const char *source = from.start + row * from.row;
        dnl_vector v, w;
        DNL_ROLLED
        for (int64_t at = 0; at < last; at += 2 * vector) {
            dnl_vector_load(&v, source + at, avx2);
            dnl_vector_load(&w, source + at + vector, avx2);
            dnl_vector_store(target + at, &v, avx2);
            dnl_vector_store(target + at + vector, &w, avx2);
        }
        dnl_vector_load(&v, source + last, avx2);
        dnl_vector_load(&w, source + last + second, avx2);
        dnl_vector_store(target + last, &v, avx2);
        dnl_vector_store(target + last + second, &w, avx2);
    }
}

/* The same, where each row of `from` is one element, repeated. */
DNL_INLINE void dnl_repeat_vectors(const dnl_move *move, int from_size, bool is_signed, bool avx2)
{
    const int64_t vector = 4 * dnl_vector_lanes(avx2), last = 4 * move->cols - vector;
    const dnl_grid to = move->to, from = move->from;
    DNL_ROLLED
    for (int64_t row = 0, rows = move->rows; row < rows; row++) {
        char *target = to.start + row * to.row;
        dnl_vector v;
        dnl_vector_splat(&v, dnl_read_lane(from.start + row * from.row, from_size, is_signed),
                         avx2);
        DNL_ROLLED
        for (int64_t at = 0; at < last; at += vector)
            dnl_vector_store(target + at, &v, avx2);
        dnl_vector_store(target + last, &v, avx2);
    }
}

/* The sizes are constants here. */
DNL_INLINE void dnl_move_rows(const dnl_move *move, int to_size, int from_size, bool is_signed,
                              bool avx2)
{
    const dnl_grid to = move->to, from = move->from;
    const int64_t rows = move->rows, cols = move->cols;
    const bool fills_vectors = to_size == 4 && to.col == 4 && cols >= dnl_vector_lanes(avx2);

    if (fills_vectors && from.col == 0) {
        dnl_repeat_vectors(move, from_size, is_signed, avx2);
    } else if (fills_vectors && from_size == 4 && from.col == 4) {
        dnl_copy_vectors(to, from, rows, cols, avx2);
    } else if (to_size != from_size && to.col == to_size && from.col == from_size &&
               cols >= DNL_RESIZE_RUN) {
        DNL_ROLLED
        for (int64_t row = 0; row < rows; row++) {
            DNL_ROLLED
            for (int64_t col = 0; col < cols; col += DNL_RESIZE_RUN) {
                int64_t at = dnl_min(col, cols - DNL_RESIZE_RUN);
                dnl_resize_run(to.start + row * to.row + at * to_size, to_size,
                               from.start + row * from.row + at * from_size, from_size, is_signed);
            }
        }
    } else {
        DNL_ROLLED
        for (int64_t row = 0; row < rows; row++) {
            DNL_ROLLED
            for (int64_t col = 0; col < cols; col++) {
                const char *source = from.start + row * from.row + col * from.col;
                dnl_write_lane(to.start + row * to.row + col * to.col, to_size,
                               dnl_read_lane(source, from_size, is_signed));
            }
        }
    }
}

/* 32-bit elements that are adjacent down the columns of `from`, and along the rows of `to`. */
DNL_INLINE void dnl_move_transposed(const dnl_move *move)
{
    const dnl_grid to = move->to, from = move->from;
    const int64_t rows = move->rows, cols = move->cols;
    for (int64_t col = 0; col < cols; col += 4) {
        char *target = to.start + dnl_min(col, cols - 4) * 4;
        const char *source = from.start + dnl_min(col, cols - 4) * from.col;
        DNL_ROLLED
        for (int64_t row = 0; row < rows - 4; row += 4)
            dnl_transpose_quads(target + row * to.row, to.row, source + row * 4, from.col);
        dnl_transpose_quads(target + (rows - 4) * to.row, to.row, source + (rows - 4) * 4,
                            from.col);
    }
}

DNL_INLINE void dnl_move_block(const dnl_move *move, bool avx2)
{
    if (move->to_size == move->from_size) {
        if (move->from.row == 4 && move->to.col == 4 && dnl_abs(move->from.col) > 4 &&
            move->rows >= 4 && move->cols >= 4)
            dnl_move_transposed(move);
        else
            dnl_move_rows(move, 4, 4, false, avx2);
    } else if (move->to_size == 2) {
        dnl_move_rows(move, 2, 4, false, avx2);
    } else if (move->to_size == 1) {
        dnl_move_rows(move, 1, 4, false, avx2);
    } else if (move->from_size == 2 && move->is_signed) {
        dnl_move_rows(move, 4, 2, true, avx2);
    } else if (move->from_size == 2) {
        dnl_move_rows(move, 4, 2, false, avx2);
    } else if (move->is_signed) {
        dnl_move_rows(move, 4, 1, true, avx2);
    } else {
        dnl_move_rows(move, 4, 1, false, avx2);
    }
}

DNL_VECTORIZE DNL_FOR_BASELINE static void dnl_move_baseline(const dnl_move *move)
{
    dnl_move_block(move, false);
}

#if DNL_PORTABLE_AVX2
DNL_VECTORIZE DNL_FOR_AVX2 static void dnl_move_avx2(const dnl_move *move)
{
    dnl_move_block(move, true);
}
#endif

static inline void dnl_run_move(const dnl_move *move, bool avx2)
{
    DNL_IF_AVX2(avx2 && move->cols >= 8, dnl_move_avx2(move))
    dnl_move_baseline(move);
}

#endif

/* ================================================================================================
 * src/portable/script.h
 * ============================================================================================= */

/* A script: a lane program with a place found for each value, ready for the interpreter.
 *
 * A register holds one value for a whole block of elements, row after row. Where an operand in
 * memory lies in whole chunks, a step may read or write it there, and the load or store then has
 * nothing to copy. */
#ifndef DNL_PORTABLE_SCRIPT_H
#define DNL_PORTABLE_SCRIPT_H

enum {
    DNL_BLOCK_LANES = 256,
    DNL_BLOCK_REGISTERS = 13 /* 12 live values, and a result that may overlap none of them */
};

/* Values are found from a few bases. A load that may skip its copy has its register's own. */
enum {
    DNL_BASE_REGISTERS,
    DNL_BASE_CONSTANTS,
    DNL_BASE_LOADED,
    DNL_BASES = DNL_BASE_LOADED + DNL_BLOCK_REGISTERS
};

/* Where a value is: so many lanes from one of those. */
typedef struct dnl_home {
    uint32_t base, lane;
} dnl_home;

/* A step, with its values found. */
typedef struct dnl_order {
    dnl_lane_op op;      /* DNL_LANE_CONSTANT copies one into a register */
    dnl_home out, in[4]; /* a store takes its value from `out` */
    int64_t imm;
    bool may_skip; /* its own copy, or that of the store after it: see dnl_may_skip */
    /* Loads and stores. */
    int slot, size;
    bool is_signed;
    dnl_layout layout;
} dnl_order;

/* A program, ready to interpret. */
typedef struct dnl_script {
    dnl_order *orders; /* and after them one of zeros, whose op is DNL_LANE_INPUT */
    int count;
    uint32_t *constants; /* a chunk for each; the first is zero */
    int constant_count;
    int lanes;
    bool avx2;
    bool pads;     /* some store must write its padding */
    bool uncommon; /* some step is not a common one */
    bool skips;    /* some load or store may skip its copy */
} dnl_script;

/* ---- Writing one ----------------------------------------------------------------------------- */

typedef struct dnl_script_writer {
    dnl_script *script;
    const dnl_kernel_desc *desc;
    int16_t last_use[DNL_MAX_STEPS];
    dnl_home home[DNL_MAX_STEPS];
    int busy_until[DNL_BLOCK_REGISTERS]; /* the last step that needs each register */
    bool failed;
} dnl_script_writer;

static const dnl_home dnl_input_home = {DNL_BASE_REGISTERS, 0};
static const dnl_home dnl_zero_home = {DNL_BASE_CONSTANTS, 0};

DNL_COLD static dnl_home dnl_script_constant(dnl_script *script, uint32_t bits)
{
    int index = 0;
    while (index < script->constant_count && script->constants[index * DNL_CHUNK] != bits)
        index++;
    if (index == script->constant_count) {
        for (int i = 0; i < DNL_CHUNK; i++)
            script->constants[index * DNL_CHUNK + i] = bits;
        script->constant_count++;
    }
    dnl_home home = {DNL_BASE_CONSTANTS, (uint32_t)(index * DNL_CHUNK)};
    return home;
}

/* The lowest register that is free at `step`, so that short programs touch little of the stack. */
DNL_COLD static dnl_home dnl_script_register(dnl_script_writer *w, int step)
{
    for (int i = 0; i < DNL_BLOCK_REGISTERS; i++) {
        if (w->busy_until[i] < step) {
            dnl_home home = {DNL_BASE_REGISTERS, (uint32_t)(i * DNL_BLOCK_LANES)};
            w->busy_until[i] = w->last_use[step];
            return home;
        }
    }
    w->failed = true;
    return dnl_input_home;
}

static dnl_order *dnl_script_order(dnl_script *script, dnl_lane_op op, dnl_home out)
{
    dnl_order *order = &script->orders[script->count++];
    script->uncommon |= op != DNL_LANE_LOAD && op != DNL_LANE_STORE && !dnl_is_common_step(op);
    order->op = op;
    order->out = out;
    return order;
}

/* A store may skip its copy if the step before it makes the value, and nothing else wants that. A
 * load may if no store can change the memory while the value is wanted. */
DNL_COLD static bool dnl_may_skip(const dnl_script_writer *w, int index)
{
    const dnl_step *steps = w->desc->program->steps, *step = &steps[index];
    if (dnl_type_size((dnl_type)step->type) != 4 || w->desc->layout[step->slot].col != 4)
        return false;
    if (step->op == DNL_LANE_STORE)
        return step->in[0] == index - 1 && w->last_use[index - 1] == index &&
               steps[index - 1].op > DNL_LANE_STORE;
    for (int i = index; i <= w->last_use[index]; i++) {
        bool apart = step->slot <= DNL_SLOT_B && steps[i].slot > DNL_SLOT_B;
        if (steps[i].op == DNL_LANE_STORE && (steps[i].in[0] == index || !apart))
            return false;
    }
    return true;
}

DNL_COLD static void dnl_script_access(dnl_script_writer *w, dnl_lane_op op, dnl_home home,
                                       dnl_place place, bool may_skip)
{
    dnl_order *order = dnl_script_order(w->script, op, home);
    order->imm = place.offset;
    order->slot = place.slot;
    order->size = dnl_type_size(place.type);
    order->is_signed = place.type == DNL_S8 || place.type == DNL_S16;
    order->layout = w->desc->layout[place.slot];
    order->may_skip = may_skip;
    w->script->skips |= may_skip;
    if (op == DNL_LANE_STORE && order->layout.padded)
        w->script->pads = true;
}

DNL_COLD static void dnl_script_step(dnl_script_writer *w, int index)
{
    const dnl_step *step = &w->desc->program->steps[index];
    dnl_lane_op op = (dnl_lane_op)step->op;
    dnl_place place = {step->slot, (dnl_type)step->type, step->imm};
    dnl_home *home = &w->home[index];

    if (op == DNL_LANE_INPUT) {
        *home = w->desc->method == DNL_METHOD_MAP ? dnl_zero_home : dnl_input_home;
    } else if (op == DNL_LANE_CONSTANT) {
        *home = dnl_script_constant(w->script, (uint32_t)step->imm);
    } else if (op == DNL_LANE_STORE) {
        dnl_home value = w->home[step->in[0]];
        *home = value.base == DNL_BASE_CONSTANTS ? dnl_script_register(w, index) : value;
        if (value.base == DNL_BASE_CONSTANTS)
            dnl_script_order(w->script, DNL_LANE_CONSTANT, *home)->in[0] = value;
        bool may_skip = dnl_may_skip(w, index);
        if (may_skip)
            w->script->orders[w->script->count - 1].may_skip = true;
        dnl_script_access(w, op, *home, place, may_skip);
    } else if (op == DNL_LANE_LOAD) {
        *home = dnl_script_register(w, index);
        bool may_skip = dnl_may_skip(w, index);
        dnl_script_access(w, op, *home, place, may_skip);
        if (may_skip) {
            home->base = DNL_BASE_LOADED + home->lane / DNL_BLOCK_LANES;
            home->lane = 0;
        }
    } else {
        *home = dnl_script_register(w, index);
        dnl_order *order = dnl_script_order(w->script, op, *home);
        order->imm = step->imm;
        for (int i = 0; i < 4 && step->in[i] != DNL_NO_VALUE; i++)
            order->in[i] = w->home[step->in[i]];
        if (op == DNL_LANE_SHL) /* AVX2 takes the count as b */
            order->in[1] = dnl_script_constant(w->script, (uint32_t)step->imm);
    }
}

/* Fills in `script`, whose `lanes` and `avx2` are set and whose other fields are zero. */
DNL_COLD static void dnl_write_script(dnl_script *script, const dnl_kernel_desc *desc,
                                      dnl_arena *arena)
{
    const dnl_program *program = desc->program;
    if (program->overflow) {
        arena->failed = true;
        return;
    }
    dnl_script_writer w;
    w.script = script;
    w.desc = desc;
    w.failed = false;
    dnl_program_last_uses(program, w.last_use);
    for (int i = 0; i < DNL_BLOCK_REGISTERS; i++)
        w.busy_until[i] = -1;

    /* Beside the steps' own, there may be a transposition, and there are the end and zero. */
    int64_t orders = 2, constants = 1;
    for (int i = 0; i < program->count; i++) {
        int op = program->steps[i].op;
        constants += op == DNL_LANE_CONSTANT || op == DNL_LANE_SHL;
        orders += op == DNL_LANE_STORE ? 2 : op != DNL_LANE_CONSTANT;
        if (op == DNL_LANE_INPUT && desc->method != DNL_METHOD_MAP)
            w.busy_until[0] = (int)dnl_max(w.busy_until[0], w.last_use[i]);
    }
    script->orders = (dnl_order *)dnl_arena_take(arena, orders * (int64_t)sizeof(dnl_order));
    script->constants = (uint32_t *)dnl_arena_take(arena, constants * DNL_CHUNK * 4);
    if (!script->orders || !script->constants)
        return;
    script->constant_count = 1;

    /* A load takes any strides, so a transposition is only a load that comes first. */
    if (desc->method == DNL_METHOD_TRANSPOSE) {
        dnl_script_access(&w, DNL_LANE_LOAD, dnl_input_home,
                          dnl_place_of(DNL_SLOT_A, desc->format.a), false);
        script->orders[0].layout.row = script->orders[0].size;
        script->orders[0].layout.padded = false;
    }
    for (int i = 0; i < program->count; i++)
        dnl_script_step(&w, i);
    if (w.failed)
        arena->failed = true;
}

#endif

/* ================================================================================================
 * src/portable/interpreter.h
 * ============================================================================================= */

/* The interpreter of lane programs. It does each step for a whole block of elements before the
 * next, so that finding out what to do costs little beside doing it. Its registers are on the
 * stack. */
#ifndef DNL_PORTABLE_INTERPRETER_H
#define DNL_PORTABLE_INTERPRETER_H

/* The program's input is in the first. There is room to start them at a cache line. */
typedef uint32_t dnl_block_registers[DNL_BLOCK_REGISTERS * DNL_BLOCK_LANES + DNL_CACHE_LINE / 4];

static inline uint32_t *dnl_first_register(dnl_block_registers registers)
{
    return (uint32_t *)(void *)dnl_align(registers, DNL_CACHE_LINE);
}

/* The part of a kernel's elements that is in the registers. */
typedef struct dnl_patch {
    const dnl_call *call;
    uint32_t *registers;
    int64_t row, col; /* of the first element */
    int64_t rows, cols;
    int64_t pitch; /* the lanes for each row: cols, or that in whole vectors */
} dnl_patch;

/* Where a load or store finds the patch. */
static inline dnl_grid dnl_order_grid(const dnl_order *order, const dnl_patch *patch)
{
    const dnl_layout *layout = &order->layout;
    int64_t offset = order->imm + patch->row * layout->row + patch->col * layout->col;
    dnl_grid grid = {patch->call->slot[order->slot] + offset, layout->row, layout->col};
    return grid;
}

static inline bool dnl_has_whole_vectors(const dnl_order *order, const dnl_patch *patch)
{
    return order->layout.col == 4 && (patch->cols == patch->pitch || order->layout.padded);
}

DNL_INLINE void dnl_zero_chunk(uint32_t *lanes, bool avx2)
{
    dnl_vector zero;
    dnl_vector_splat(&zero, 0, avx2);
    DNL_UNROLL
    for (int i = 0; i < DNL_CHUNK; i += dnl_vector_lanes(avx2))
        dnl_vector_store((char *)(lanes + i), &zero, avx2);
}

static inline int64_t dnl_chunks_in(int64_t lanes)
{
    return (lanes + DNL_CHUNK - 1) >> DNL_CHUNK_LOG2;
}

/* Where each base is, for one patch. */
typedef struct dnl_bases {
    uint32_t *first[DNL_BASES];
    ptrdiff_t step[DNL_BASES];
} dnl_bases;

DNL_INLINE dnl_chunks dnl_locate(const dnl_bases *bases, dnl_home home)
{
    dnl_chunks chunks = {bases->first[home.base] + home.lane, bases->step[home.base]};
    return chunks;
}

/* The memory of a load or store, or null unless the patch lies there in chunks. */
DNL_INLINE dnl_chunks dnl_chunks_in_memory(const dnl_order *order, const dnl_patch *patch)
{
    dnl_grid memory = dnl_order_grid(order, patch);
    bool is_one_run = patch->rows == 1 || memory.row == 4 * patch->pitch;
    dnl_chunks chunks = {NULL, is_one_run ? 4 * DNL_CHUNK : (ptrdiff_t)memory.row};
    if ((is_one_run || patch->pitch == DNL_CHUNK) && dnl_has_whole_vectors(order, patch) &&
        ((uintptr_t)memory.start | (uintptr_t)memory.row) % 4 == 0)
        chunks.first = (uint32_t *)(void *)memory.start;
    return chunks;
}

DNL_INLINE void dnl_interpret_access(const dnl_order *order, const dnl_patch *patch,
                                     uint32_t *lanes, uint32_t *end, bool avx2)
{
    dnl_grid memory = dnl_order_grid(order, patch), held = {(char *)lanes, patch->pitch * 4, 4};
    int64_t cols = order->layout.padded ? patch->pitch : patch->cols;
    bool stores = order->op == DNL_LANE_STORE;
    /* Lanes that no element fills are zero: padding depends on it, and denormals are slow. */
    if (!stores) {
        DNL_ROLLED
        do
            dnl_zero_chunk(end -= DNL_CHUNK, avx2);
        while (cols < patch->pitch && end > lanes);
    }

    if (order->size == 4 && memory.col == 4 && cols >= dnl_vector_lanes(avx2)) {
        dnl_copy_vectors(stores ? memory : held, stores ? held : memory, patch->rows, cols, avx2);
        return;
    }
    int64_t rows = patch->rows;
    if (cols == patch->pitch && memory.row == cols * memory.col) {
        cols *= rows;
        rows = 1;
    }
    dnl_move load = {held, memory, 4, order->size, order->is_signed, rows, cols};
    dnl_move store = {memory, held, order->size, 4, false, rows, cols};
    dnl_run_move(stores ? &store : &load, avx2);
}

DNL_INLINE void dnl_locate_step(dnl_chunks at[5], const dnl_order *order, const dnl_bases *bases,
                                dnl_chunks out)
{
    at[0] = out;
    DNL_UNROLL
    for (int i = 0; i < 4; i++)
        at[1 + i] = dnl_locate(bases, order->in[i]);
}

#if DNL_PORTABLE_AVX2
/* Does as many common steps as follow each other, and returns the order after them. */
DNL_FOR_AVX2 DNL_INLINE const dnl_order *dnl_ymm_common_run(const dnl_order *order,
                                                            const dnl_bases *bases, dnl_chunks out,
                                                            int64_t chunks, int last)
{
    for (;; out = dnl_locate(bases, order->out)) {
        dnl_chunks at[5];
        dnl_locate_step(at, order, bases, out);
        if (!dnl_ymm_common_step(order->op, last, DNL_LANES_AT(at, chunks)) || (++order)->may_skip)
            return order;
    }
}

/* A tiny block's time goes mostly on finding the inputs, which takes less for a single chunk. A
 * large one should not keep looking for its last vector. */
DNL_FOR_AVX2 static const dnl_order *
dnl_ymm_common_runs(const dnl_order *order, const dnl_bases *bases, dnl_chunks out, int64_t lanes)
{
    const int last = (int)(lanes - 8) & (DNL_CHUNK - 1);
    if (lanes <= DNL_CHUNK)
        return dnl_ymm_common_run(order, bases, out, 1, last);
    if (lanes % DNL_CHUNK)
        return dnl_ymm_common_run(order, bases, out, dnl_chunks_in(lanes), last);
    return dnl_ymm_common_run(order, bases, out, dnl_chunks_in(lanes), -1);
}
#endif

DNL_INLINE void dnl_compute_one(const dnl_order *order, const dnl_bases *bases, dnl_chunks out,
                                int64_t chunks, bool avx2)
{
    const dnl_lane_op op = order->op;
    dnl_chunks at[5];
    dnl_locate_step(at, order, bases, out);
    if ((!avx2 && dnl_common_step(op, (int)order->imm, DNL_LANES_AT(at, chunks))) ||
        dnl_compute_plainly(op, (int)order->imm, DNL_LANES_AT(at, chunks)))
        return;
    DNL_IF_AVX2(avx2, dnl_compute_by_instruction(op, DNL_LANES_AT(at, chunks)))
    dnl_compute_by_hand(op, DNL_LANES_AT(at, chunks));
}

/* Does one step, whose result goes to `out`, and perhaps more. Returns the next order. */
DNL_INLINE const dnl_order *dnl_compute(const dnl_order *order, const dnl_bases *bases,
                                        dnl_chunks out, int64_t lanes, bool avx2)
{
#if DNL_PORTABLE_AVX2
    const dnl_order *next = avx2 ? dnl_ymm_common_runs(order, bases, out, lanes) : order;
    if (next > order)
        return next;
#endif
    dnl_compute_one(order, bases, out, dnl_chunks_in(lanes), avx2);
    return order + 1;
}

/* An op may run in place, but a step's result must not overlap its inputs. */
DNL_INLINE bool dnl_reads(const dnl_order *order, const dnl_bases *bases, const uint32_t *memory)
{
    bool reads = false;
    for (int i = 0; i < 4; i++)
        reads |= bases->first[order->in[i].base] == memory;
    return reads;
}

DNL_INLINE void dnl_interpret_orders(const dnl_script *script, const dnl_patch *patch, bool avx2)
{
    /* With AVX2, common steps can stop at any vector. */
    const int64_t unit = avx2 && !script->uncommon ? 8 : DNL_CHUNK;
    const int64_t lanes = (patch->rows * patch->pitch + unit - 1) & -unit,
                  chunks = dnl_chunks_in(lanes);
    const bool is_whole = lanes == patch->rows * patch->pitch;
    dnl_bases bases;
    bases.first[DNL_BASE_REGISTERS] = patch->registers;
    bases.first[DNL_BASE_CONSTANTS] = script->constants;
    bases.step[DNL_BASE_REGISTERS] = 4 * DNL_CHUNK;
    bases.step[DNL_BASE_CONSTANTS] = 0;

    for (const dnl_order *order = script->orders; order->op != DNL_LANE_INPUT;) {
        const dnl_chunks held = {patch->registers + order->out.lane, 4 * DNL_CHUNK};
        dnl_chunks memory = {NULL, 0};
        if (order->op > DNL_LANE_STORE || order->op == DNL_LANE_CONSTANT) {
            if (order->may_skip && is_whole)
                memory = dnl_chunks_in_memory(order + 1, patch);
            bool stores = memory.first && !dnl_reads(order, &bases, memory.first);
            order = dnl_compute(order, &bases, stores ? memory : held, lanes, avx2) + stores;
            continue;
        }
        if (order->may_skip && order->op == DNL_LANE_LOAD) {
            size_t base = DNL_BASE_LOADED + order->out.lane / DNL_BLOCK_LANES;
            memory = is_whole ? dnl_chunks_in_memory(order, patch) : memory;
            bases.first[base] = memory.first ? memory.first : held.first;
            bases.step[base] = memory.first ? memory.step : held.step;
        }
        if (!memory.first)
            dnl_interpret_access(order, patch, held.first, held.first + chunks * DNL_CHUNK, avx2);
        order++;
    }
}

DNL_VECTORIZE DNL_FOR_BASELINE static void dnl_interpret_baseline(const dnl_script *script,
                                                                  const dnl_patch *patch)
{
    dnl_interpret_orders(script, patch, false);
}

#if DNL_PORTABLE_AVX2
DNL_VECTORIZE DNL_FOR_AVX2 static void dnl_interpret_avx2(const dnl_script *script,
                                                          const dnl_patch *patch)
{
    dnl_interpret_orders(script, patch, true);
}
#endif

static inline void dnl_interpret(const dnl_script *script, const dnl_patch *patch)
{
    DNL_IF_AVX2(script->avx2, dnl_interpret_avx2(script, patch))
    dnl_interpret_baseline(script, patch);
}

#endif

/* ================================================================================================
 * src/portable/product.h
 * ============================================================================================= */

/* The inner loops of products: one register tile, for one term of the sum.
 *
 * A tile comes in a few shapes, each of 6 to 12 vectors of sums, which is about what two multiply
 * pipes need to stay busy. So the fewer its rows, the wider it is. A shape that is too large for
 * the work repeats its last row or column, which writes the same results twice and needs no tail.
 * Every shape does the same arithmetic for an element, so the choice never changes a bit. */
#ifndef DNL_PORTABLE_PRODUCT_H
#define DNL_PORTABLE_PRODUCT_H

enum {
    DNL_PORTABLE_MR = 6,      /* 6 x 2 sums, 2 of B, 1 of A and a product fill 16 registers */
    DNL_PORTABLE_VECTORS = 2, /* in such a tile */
    DNL_WIDEST_SHAPE = 8,
    DNL_DOT_SUMS = 8 /* in every shape of a dot tile */
};

/* ---- Columns in the lanes -------------------------------------------------------------------- */

/* to = from + A * B, as a sum of outer products. An element is an f32, or a pair of s16 along k. */
typedef struct dnl_outer_tile {
    const char *a, *b;
    int64_t a_row, a_k, b_k;
    const int64_t *b_vectors; /* where a row of B has each vector, from the first */
    int64_t k;
    int rows, vectors;
    bool pairs;
    dnl_grid from, to; /* with adjacent columns; a null `from` is zero */
} dnl_outer_tile;

/* The most vectors that a tile of so many rows takes. */
static inline int dnl_outer_width(int64_t rows)
{
    return rows == 1 ? 8 : rows == 2 ? 4 : 2;
}

/* `rows` and `vectors` are the shape's, and constants. */
DNL_INLINE void dnl_outer_loop(const dnl_outer_tile *t, int rows, int vectors, bool pairs,
                               bool avx2)
{
    const int64_t bytes = 4 * dnl_vector_lanes(avx2);
    int64_t row[DNL_PORTABLE_MR], col[DNL_WIDEST_SHAPE];
    const char *a_rows[DNL_PORTABLE_MR], *b_cols[DNL_WIDEST_SHAPE];
    dnl_vector sum[DNL_PORTABLE_MR * DNL_PORTABLE_VECTORS], b[DNL_WIDEST_SHAPE];

    DNL_UNROLL
    for (int r = 0; r < rows; r++) {
        row[r] = dnl_min(r, t->rows - 1);
        a_rows[r] = t->a + row[r] * t->a_row;
    }
    DNL_UNROLL
    for (int v = 0; v < vectors; v++) {
        col[v] = v < DNL_PORTABLE_VECTORS ? v : dnl_min(v, t->vectors - 1);
        b_cols[v] = t->b + (v < 2 ? v * bytes : t->b_vectors[col[v]]);
    }
    DNL_UNROLL
    for (int i = 0; i < rows * vectors; i++) {
        if (t->from.start) {
            const char *from = t->from.start + row[i / vectors] * t->from.row;
            dnl_vector_load(&sum[i], from + col[i % vectors] * bytes, avx2);
        } else {
            dnl_vector_splat(&sum[i], 0, avx2);
        }
    }

    const int64_t a_k = t->a_k, b_k = t->b_k;
    int64_t a_at = 0, b_at = 0;
    for (int64_t k = t->k; k > 0; k--, a_at += a_k, b_at += b_k) {
        DNL_UNROLL
        for (int v = 0; v < vectors; v++)
            dnl_vector_load(&b[v], b_cols[v] + b_at, avx2);
        DNL_UNROLL
        for (int r = 0; r < rows; r++) {
            uint32_t a = dnl_read_lane(a_rows[r] + a_at, 4, false);
            DNL_UNROLL
            for (int v = 0; v < vectors; v++)
                dnl_vector_scale_add(&sum[r * vectors + v], a, &b[v], pairs, avx2);
        }
    }

    const dnl_grid to = t->to;
    DNL_UNROLL
    for (int i = 0; i < rows * vectors; i++)
        dnl_vector_store(to.start + row[i / vectors] * to.row + col[i % vectors] * bytes, &sum[i],
                         avx2);
}

DNL_INLINE void dnl_outer_shapes(const dnl_outer_tile *t, bool pairs, bool avx2)
{
    if (t->vectors == 1)
        dnl_outer_loop(t, 6, 1, pairs, avx2);
    else if (t->rows > 4)
        dnl_outer_loop(t, 6, 2, pairs, avx2);
    else if (t->vectors == 2)
        dnl_outer_loop(t, 4, 2, pairs, avx2);
    else if (t->rows == 2)
        dnl_outer_loop(t, 2, 4, pairs, avx2);
    else
        dnl_outer_loop(t, 1, 8, pairs, avx2);
}

DNL_INLINE void dnl_outer_types(const dnl_outer_tile *t, bool avx2)
{
    if (t->pairs)
        dnl_outer_shapes(t, true, avx2);
    else
        dnl_outer_shapes(t, false, avx2);
}

/* ---- k in the lanes -------------------------------------------------------------------------- */

/* to += A * B, in f32, with k adjacent in both. rows * cols is at most DNL_DOT_SUMS. */
typedef struct dnl_dot_tile {
    const char *a, *b;
    int64_t a_row, b_col;
    int64_t k;
    int rows, cols;
    uint32_t *to;
    int64_t to_row; /* in lanes */
} dnl_dot_tile;

/* The columns in the shape that takes so many rows. */
static inline int dnl_dot_width(int64_t rows)
{
    return rows == 1 ? 8 : rows == 2 ? 4 : rows <= 4 ? 2 : 1;
}

/* One vector along k, for a shape of so many rows. */
DNL_INLINE void dnl_dot_step(dnl_vector *sum, int rows, const char *const *a_rows,
                             const char *const *b_cols, int64_t at, bool avx2)
{
    const int cols = DNL_DOT_SUMS / rows;
    dnl_vector a[DNL_DOT_SUMS], b[DNL_DOT_SUMS];
    DNL_UNROLL
    for (int i = 0; i < DNL_DOT_SUMS; i++) {
        if (i % cols == 0)
            dnl_vector_load(&a[i / cols], a_rows[i / cols] + at, avx2);
        if (i < cols)
            dnl_vector_load(&b[i], b_cols[i] + at, avx2);
        dnl_vector_multiply_add(&sum[i], &a[i / cols], &b[i % cols], avx2);
    }
}

/* Leaves a vector of partial sums in `lanes` for each element of the shape. k fills a vector. */
DNL_INLINE void dnl_dot_loop(const dnl_dot_tile *t, int rows, float (*lanes)[DNL_MOST_LANES],
                             bool avx2)
{
    static const int32_t masks[2 * DNL_MOST_LANES] = {0,  0,  0,  0,  0,  0,  0,  0,
                                                      -1, -1, -1, -1, -1, -1, -1, -1};
    const int64_t vector = 4 * dnl_vector_lanes(avx2), bytes = 4 * t->k;
    const int64_t rest = bytes & (vector - 1);
    const char *a_rows[DNL_DOT_SUMS], *b_cols[DNL_DOT_SUMS];
    dnl_vector sum[DNL_DOT_SUMS], mask;

    DNL_UNROLL
    for (int i = 0; i < DNL_DOT_SUMS; i++) {
        a_rows[i] = t->a + dnl_min(i, t->rows - 1) * t->a_row;
        b_cols[i] = t->b + dnl_min(i, t->cols - 1) * t->b_col;
        dnl_vector_splat(&sum[i], 0, avx2);
    }
    /* The tail of k comes first, as the last whole vector, less the lanes that the loop will do. */
    if (rest) {
        dnl_dot_step(sum, rows, a_rows, b_cols, bytes - vector, avx2);
        dnl_vector_load(&mask, (const char *)masks + sizeof masks / 2 - (vector - rest), avx2);
        DNL_UNROLL
        for (int i = 0; i < DNL_DOT_SUMS; i++)
            dnl_vector_mask(&sum[i], &mask, avx2);
    }
    for (int64_t at = 0; at < bytes - rest; at += vector)
        dnl_dot_step(sum, rows, a_rows, b_cols, at, avx2);
    DNL_UNROLL
    for (int i = 0; i < DNL_DOT_SUMS; i++)
        dnl_vector_store((char *)lanes[i], &sum[i], avx2);
}

DNL_INLINE float dnl_read_float(const char *from)
{
    float value;
    memcpy(&value, from, sizeof value);
    return value;
}

/* Adds up the lanes of four vectors. Once they are transposed, that is a sum of whole vectors. */
DNL_INLINE void dnl_add_across(float *totals, float (*lanes)[DNL_MOST_LANES], bool avx2)
{
    float turned[4][4];
    DNL_UNROLL
    for (int i = 0; i < 4; i++)
        for (int j = 0; j < 4 && dnl_vector_lanes(avx2) == 8; j++)
            lanes[i][j] += lanes[i][j + 4];
    dnl_transpose_quads((char *)turned, sizeof turned[0], (const char *)lanes, sizeof lanes[0]);
    for (int j = 0; j < 4; j++)
        totals[j] = (turned[0][j] + turned[1][j]) + (turned[2][j] + turned[3][j]);
}

static void dnl_dot_scalar(const dnl_dot_tile *t)
{
    for (int r = 0; r < t->rows; r++) {
        for (int c = 0; c < t->cols; c++) {
            const char *a = t->a + r * t->a_row, *b = t->b + c * t->b_col;
            uint32_t *to = t->to + r * t->to_row + c;
            float total = dnl_as_float(*to);
            DNL_ROLLED
            for (int64_t k = 0; k < t->k; k++)
                total += dnl_read_float(a + k * 4) * dnl_read_float(b + k * 4);
            *to = dnl_float_bits(total);
        }
    }
}

DNL_INLINE void dnl_dot_shapes(const dnl_dot_tile *t, bool avx2)
{
    float lanes[DNL_DOT_SUMS][DNL_MOST_LANES], totals[DNL_DOT_SUMS];
    const int rows = t->rows, cols = t->cols, width = dnl_dot_width(rows);
    if (t->k < dnl_vector_lanes(avx2)) {
        dnl_dot_scalar(t);
        return;
    }
    switch (width) {
    case 8: dnl_dot_loop(t, 1, lanes, avx2); break;
    case 4: dnl_dot_loop(t, 2, lanes, avx2); break;
    case 2: dnl_dot_loop(t, 4, lanes, avx2); break;
    default: dnl_dot_loop(t, 8, lanes, avx2); break;
    }
    dnl_add_across(totals, lanes, avx2);
    dnl_add_across(totals + 4, lanes + 4, avx2);

    const int shift = width == 8 ? 3 : width / 2;
    DNL_UNROLL
    for (int i = 0; i < DNL_DOT_SUMS; i++) {
        int r = i >> shift, c = i & (width - 1);
        if (r < rows && c < cols) {
            uint32_t *to = t->to + r * t->to_row + c;
            *to = dnl_float_bits(dnl_as_float(*to) + totals[i]);
        }
    }
}

/* ---- The compiled copies --------------------------------------------------------------------- */

DNL_FOR_BASELINE static void dnl_outer_baseline(const dnl_outer_tile *t)
{
    dnl_outer_types(t, false);
}

DNL_VECTORIZE DNL_FOR_BASELINE static void dnl_dot_baseline(const dnl_dot_tile *t)
{
    dnl_dot_shapes(t, false);
}

#if DNL_PORTABLE_AVX2
DNL_FOR_AVX2 static void dnl_outer_avx2(const dnl_outer_tile *t)
{
    dnl_outer_types(t, true);
}

DNL_VECTORIZE DNL_FOR_AVX2 static void dnl_dot_avx2(const dnl_dot_tile *t)
{
    dnl_dot_shapes(t, true);
}
#endif

static inline void dnl_run_outer_tile(const dnl_outer_tile *t, bool avx2)
{
    DNL_IF_AVX2(avx2, dnl_outer_avx2(t))
    dnl_outer_baseline(t);
}

static inline void dnl_run_dot_tile(const dnl_dot_tile *t, bool avx2)
{
    DNL_IF_AVX2(avx2, dnl_dot_avx2(t))
    dnl_dot_baseline(t);
}

#endif

/* ================================================================================================
 * src/portable/kernels.h
 * ============================================================================================= */

/* The portable kernels: the loops over a kernel's elements, a patch at a time.
 *
 * A patch is as much as one of the interpreter's registers holds, which is several register tiles.
 * Its sums go to the first register, and the interpreter takes them from there. */
#ifndef DNL_PORTABLE_KERNELS_H
#define DNL_PORTABLE_KERNELS_H

typedef struct dnl_portable_kernel {
    dnl_script script;
    dnl_method method;
    int64_t cols;
    int64_t patch_rows;
    /* Set if the program only stores its input, or one load, as adjacent 32-bit elements. These
     * then go straight to their place. */
    const dnl_order *plain_store;

    /* Products. */
    dnl_layout a, b, partial;
    int64_t k; /* in groups */
    int64_t mr, b_panel, partial_step;
    int nr_log2;
    int64_t b_vectors[DNL_WIDEST_SHAPE];
    dnl_batch_form batch;
    dnl_order seed; /* a load, whose slot is 0 if the sums start from zero */
    bool pairs, resumes;
} dnl_portable_kernel;

static inline int64_t dnl_whole_vectors(const dnl_portable_kernel *kernel, int64_t cols)
{
    return (cols + kernel->script.lanes - 1) & -kernel->script.lanes;
}

/* ---- Maps and transpositions ----------------------------------------------------------------- */

static void dnl_portable_map(const dnl_call *call, const void *state)
{
    const dnl_portable_kernel *kernel = (const dnl_portable_kernel *)state;
    const dnl_script *script = &kernel->script;
    const int64_t width = DNL_BLOCK_LANES / (int)kernel->patch_rows & -script->lanes;
    const int64_t step =
        kernel->patch_rows * kernel->cols <= DNL_BLOCK_LANES ? kernel->cols : width;
    dnl_block_registers registers;
    dnl_patch patch = {call, dnl_first_register(registers), 0, 0, 0, 0, 0};

    for (patch.row = 0; patch.row < call->rows; patch.row += patch.rows) {
        patch.rows = dnl_min(kernel->patch_rows, call->rows - patch.row);
        for (patch.col = 0; patch.col < kernel->cols; patch.col += patch.cols) {
            patch.cols = dnl_min(step, kernel->cols - patch.col);
            patch.pitch = script->pads ? dnl_whole_vectors(kernel, patch.cols) : patch.cols;
            if (kernel->plain_store && patch.pitch == patch.cols) {
                const dnl_order *load = script->orders;
                dnl_grid to = dnl_order_grid(kernel->plain_store, &patch);
                dnl_grid from = dnl_order_grid(load, &patch);
                dnl_move move = {to, from, 4, load->size, load->is_signed, patch.rows, patch.cols};
                dnl_run_move(&move, script->avx2);
            } else {
                dnl_interpret(script, &patch);
            }
        }
    }
}

enum { DNL_SQUARE_PATCH = 16 }; /* the side of one that fills a register */

/* A patch is square if some operand runs down the columns, so that both sides use whole cache
 * lines. Otherwise it is as wide as it can be, or, so that copies can be skipped, a single chunk
 * wide or a single row tall. */
DNL_COLD static int64_t dnl_map_patch_rows(const dnl_portable_kernel *kernel, int64_t rows)
{
    const dnl_script *script = &kernel->script;
    int64_t width = script->pads ? dnl_whole_vectors(kernel, kernel->cols) : kernel->cols;
    if (script->skips && !kernel->plain_store && width % DNL_CHUNK == 0)
        width = dnl_min(rows * DNL_CHUNK, DNL_BLOCK_LANES) > width ? (int)DNL_CHUNK
                                                                   : (int)DNL_BLOCK_LANES;
    for (int i = 0; i < script->count; i++) {
        const dnl_order *order = &script->orders[i];
        if (order->layout.row != 0 && dnl_abs(order->layout.row) < dnl_abs(order->layout.col))
            width = dnl_min(width, DNL_SQUARE_PATCH);
    }
    return DNL_BLOCK_LANES / dnl_min(width, DNL_BLOCK_LANES);
}

/* ---- Products -------------------------------------------------------------------------------- */

enum { DNL_STAGED_K = 96 }; /* the rows of B's last columns in one copy: 3 KB of stack */

/* What fills a register, in whole tiles and whole panels. */
static inline int64_t dnl_product_patch_cols(int64_t rows)
{
    return DNL_BLOCK_LANES / (rows == 1 ? 1 : rows == 2 ? 2 : rows <= 4 ? 4 : 8);
}

/* More than 8 only for a product so narrow that all its columns fit. */
DNL_COLD static int64_t dnl_product_patch_rows(const dnl_portable_kernel *kernel, int mr)
{
    int64_t pitch = dnl_min(dnl_whole_vectors(kernel, kernel->cols), dnl_product_patch_cols(8));
    return DNL_BLOCK_LANES / pitch / mr * mr;
}

/* One call of a product's kernel. */
typedef struct dnl_product_walk {
    const dnl_portable_kernel *kernel;
    dnl_patch patch;
    /* A copy of B's last columns, where a whole vector would reach past the end of its rows. */
    const char *staged_from;
    uint32_t staged[(int)DNL_STAGED_K * DNL_MOST_LANES];
} dnl_product_walk;

/* Shifts, because a division here would show in small products. */
static inline int64_t dnl_b_column(const dnl_portable_kernel *kernel, int64_t col)
{
    int64_t panel = col >> kernel->nr_log2;
    return panel * kernel->b_panel + (col - (panel << kernel->nr_log2)) * kernel->b.col;
}

/* One term: the rows of A that the patch takes, and all of B. */
static inline dnl_pair dnl_walk_term(const dnl_product_walk *walk, int64_t term)
{
    const dnl_portable_kernel *kernel = walk->kernel;
    const dnl_call *call = walk->patch.call;
    uintptr_t a = (uintptr_t)call->slot[DNL_SLOT_A], b = (uintptr_t)call->slot[DNL_SLOT_B];
    if (kernel->batch == DNL_BATCH_STRIDED) {
        a += (uintptr_t)(term * call->a_step);
        b += (uintptr_t)(term * call->b_step);
    } else if (kernel->batch == DNL_BATCH_LIST) {
        a += (uintptr_t)call->pairs[term].a;
        b += (uintptr_t)call->pairs[term].b;
    }
    dnl_pair pair = {(const char *)a + walk->patch.row * kernel->a.row, (const char *)b};
    return pair;
}

/* Does the tile's single vector, of which only `cols` lanes may be read from B. */
static void dnl_walk_staged(dnl_product_walk *walk, dnl_outer_tile tile, int64_t cols)
{
    const dnl_script *script = &walk->kernel->script;
    const dnl_grid staged = {(char *)walk->staged, 4 * script->lanes, 4};
    const char *a = tile.a, *b = tile.b;
    const int64_t k = tile.k, b_k = tile.b_k;
    tile.b = staged.start;
    tile.b_k = staged.row;
    for (int64_t done = 0; done < k; done += tile.k, tile.from = tile.to) {
        const char *source = b + done * b_k;
        tile.a = a + done * tile.a_k;
        tile.k = dnl_min(DNL_STAGED_K, k - done);
        if (!walk->staged_from)
            memset(walk->staged, 0, (size_t)(tile.k * staged.row));
        /* A short k is copied once, and serves every row. */
        if (source != walk->staged_from || k > DNL_STAGED_K) {
            dnl_grid in_place = {(char *)(uintptr_t)source, b_k, 4};
            dnl_move copy = {staged, in_place, 4, 4, false, tile.k, cols};
            dnl_run_move(&copy, script->avx2);
            walk->staged_from = source;
        }
        dnl_run_outer_tile(&tile, script->avx2);
    }
}

static inline dnl_grid dnl_grid_at(dnl_grid grid, int64_t row, int64_t col)
{
    if (grid.start)
        grid.start += row * grid.row + col * 4;
    return grid;
}

/* to = from + one term, with columns in the lanes. */
static void dnl_walk_outer(dnl_product_walk *walk, dnl_pair term, dnl_grid from, dnl_grid to)
{
    const dnl_portable_kernel *kernel = walk->kernel;
    const dnl_patch *patch = &walk->patch;
    const int lanes = kernel->script.lanes;
    const int readable = (int)(kernel->b.padded ? patch->pitch : patch->cols);
    const int whole = lanes == 8 ? readable >> 3 : readable >> 2;
    dnl_outer_tile tile;
    tile.a_row = kernel->a.row;
    tile.a_k = kernel->a.col;
    tile.b_k = kernel->b.row;
    tile.b_vectors = kernel->b_vectors;
    tile.k = kernel->k;
    tile.pairs = kernel->pairs;

    for (int64_t row = 0; row < patch->rows; row += tile.rows) {
        tile.a = (const char *)term.a + row * kernel->a.row;
        tile.rows = (int)dnl_min(DNL_PORTABLE_MR, patch->rows - row);
        for (int v = 0; v * lanes < readable; v += tile.vectors) {
            tile.b = (const char *)term.b + dnl_b_column(kernel, patch->col + v * lanes);
            tile.vectors = v < whole ? (int)dnl_min(dnl_outer_width(tile.rows), whole - v) : 1;
            tile.from = dnl_grid_at(from, row, v * lanes);
            tile.to = dnl_grid_at(to, row, v * lanes);
            if (v < whole)
                dnl_run_outer_tile(&tile, kernel->script.avx2);
            else
                dnl_walk_staged(walk, tile, readable - v * lanes);
        }
    }
}

/* Adds one term to the first register, with k in the lanes. */
static void dnl_walk_dot(const dnl_product_walk *walk, dnl_pair term)
{
    const dnl_portable_kernel *kernel = walk->kernel;
    const dnl_patch *patch = &walk->patch;
    dnl_dot_tile tile;
    tile.a_row = kernel->a.row;
    tile.b_col = kernel->b.col;
    tile.k = kernel->k;
    tile.to_row = patch->pitch;

    for (int64_t row = 0; row < patch->rows; row += tile.rows) {
        tile.a = (const char *)term.a + row * kernel->a.row;
        tile.rows = (int)dnl_min(kernel->mr, patch->rows - row);
        for (int64_t col = 0; col < patch->cols; col += tile.cols) {
            tile.b = (const char *)term.b + dnl_b_column(kernel, patch->col + col);
            tile.cols = (int)dnl_min(dnl_dot_width(tile.rows), patch->cols - col);
            tile.to = patch->registers + row * patch->pitch + col;
            dnl_run_dot_tile(&tile, kernel->script.avx2);
        }
    }
}

static inline dnl_grid dnl_walk_partial(const dnl_product_walk *walk, int64_t index)
{
    const dnl_portable_kernel *kernel = walk->kernel;
    const dnl_patch *patch = &walk->patch;
    int64_t offset =
        index * kernel->partial_step + patch->row * kernel->partial.row + patch->col * 4;
    dnl_grid grid = {patch->call->slot[DNL_SLOT_PARTIAL] + offset, kernel->partial.row, 4};
    return grid;
}

/* Sets the first register to the total of the seed and `count` blocks of partial sums. */
DNL_VECTORIZE static void dnl_walk_first_sums(const dnl_product_walk *walk, int64_t count)
{
    const dnl_portable_kernel *kernel = walk->kernel;
    const dnl_patch *patch = &walk->patch;
    memset(patch->registers, 0, (size_t)(patch->rows * patch->pitch * 4));
    if (kernel->seed.slot) {
        dnl_grid sums = {(char *)patch->registers, patch->pitch * 4, 4};
        dnl_grid seed = dnl_order_grid(&kernel->seed, patch);
        dnl_move load = {sums, seed, 4, 4, false, patch->rows, patch->cols};
        dnl_run_move(&load, kernel->script.avx2);
    }
    for (int64_t index = 0; index < count; index++) {
        dnl_grid partial = dnl_walk_partial(walk, index);
        uint32_t *sums = patch->registers, more[4];
        for (int64_t row = 0; row < patch->rows; row++) {
            DNL_ROLLED
            for (int64_t col = 0; col < patch->pitch; col += 4, sums += 4) {
                memcpy(more, partial.start + row * partial.row + col * 4, sizeof more);
                if (kernel->pairs)
                    for (int i = 0; i < 4; i++)
                        sums[i] += more[i];
                else
                    for (int i = 0; i < 4; i++)
                        sums[i] = dnl_float_bits(dnl_as_float(sums[i]) + dnl_as_float(more[i]));
            }
        }
    }
}

/* What an outer tile starts from, which is zero or any one block. Anything else, and whatever a
 * dot tile adds to, goes to the first register, which is `sums`. */
static inline dnl_grid dnl_walk_start(const dnl_product_walk *walk, bool has_outer_tiles,
                                      int64_t partials, dnl_grid sums)
{
    const dnl_order *seed = &walk->kernel->seed;
    const dnl_grid zero = {NULL, 0, 4};
    if (has_outer_tiles && !seed->slot && partials <= 1)
        return partials ? dnl_walk_partial(walk, 0) : zero;
    if (has_outer_tiles && partials == 0 && dnl_has_whole_vectors(seed, &walk->patch))
        return dnl_order_grid(seed, &walk->patch);
    dnl_walk_first_sums(walk, partials);
    return sums;
}

static void dnl_walk_patch(dnl_product_walk *walk, int64_t terms, int64_t partials)
{
    const dnl_portable_kernel *kernel = walk->kernel;
    const dnl_order *store = kernel->plain_store;
    dnl_patch *patch = &walk->patch;
    const dnl_grid sums = {(char *)patch->registers, patch->pitch * 4, 4};
    const bool has_outer_tiles = kernel->method == DNL_METHOD_BROADCAST && terms > 0;
    const bool direct = has_outer_tiles && store && dnl_has_whole_vectors(store, patch);

    /* Rows narrower than a vector end up overlapping, so that steps have no gaps to compute on. */
    const bool closes_up = has_outer_tiles && patch->cols < kernel->script.lanes &&
                           !kernel->script.pads && kernel->b.padded;
    const int64_t pitch = closes_up ? patch->cols : patch->pitch, lanes = patch->rows * pitch;
    dnl_grid last = {sums.start, pitch * 4, 4};
    if (direct)
        last = dnl_order_grid(store, patch);
    else if (lanes % DNL_CHUNK)
        dnl_zero_chunk(patch->registers + (lanes & -DNL_CHUNK), false);

    dnl_grid from = dnl_walk_start(walk, has_outer_tiles, partials, sums);
    for (int64_t i = 0; i < terms; i++, from = sums) {
        if (kernel->method == DNL_METHOD_DOT)
            dnl_walk_dot(walk, dnl_walk_term(walk, i));
        else
            dnl_walk_outer(walk, dnl_walk_term(walk, i), from, i == terms - 1 ? last : sums);
    }
    patch->pitch = pitch;
    if (!direct)
        dnl_interpret(&kernel->script, patch);
}

static void dnl_portable_product(const dnl_call *call, const void *state)
{
    const dnl_portable_kernel *kernel = (const dnl_portable_kernel *)state;
    const int64_t terms = kernel->k == 0 ? 0 : kernel->batch == DNL_BATCH_SINGLE ? 1 : call->count;
    const int64_t partials = kernel->resumes ? call->partials : 0;
    dnl_block_registers registers;
    dnl_product_walk walk;
    dnl_patch *patch = &walk.patch;
    walk.kernel = kernel;
    walk.staged_from = NULL;
    patch->call = call;
    patch->registers = dnl_first_register(registers);

    for (patch->row = 0; patch->row < call->rows; patch->row += patch->rows) {
        patch->rows = dnl_min(kernel->patch_rows, call->rows - patch->row);
        int64_t step = dnl_product_patch_cols(patch->rows);
        for (patch->col = 0; patch->col < kernel->cols; patch->col += step) {
            patch->cols = dnl_min(step, kernel->cols - patch->col);
            patch->pitch = dnl_whole_vectors(kernel, patch->cols);
            dnl_walk_patch(&walk, terms, partials);
        }
    }
}

#endif

/* ================================================================================================
 * src/portable/backend.h
 * ============================================================================================= */

/* The portable back end, for where no code can be generated. It chooses a product's tile, and
 * builds a kernel by filling in the numbers that the loops in kernels.h read. */
#ifndef DNL_PORTABLE_BACKEND_H
#define DNL_PORTABLE_BACKEND_H

/* Measured on x86, and for NEON counted on two pipes. */
static double dnl_portable_cycles_per_vector(const dnl_backend *self, bool pairs)
{
    return DNL_NEON ? (pairs ? 2 : 1) : self->lanes == 4 ? 1 : pairs ? 0.75 : 0.5;
}

/* The cycles that a tile spends outside its loop. A dot tile has to add across its lanes. */
enum { DNL_OUTER_TILE_CYCLES = 50, DNL_DOT_TILE_CYCLES = 85 };

DNL_COLD static void dnl_choose_portable_outer(const dnl_backend *self, const dnl_product *p,
                                               dnl_tile *tile)
{
    /* No tile is quicker than one of 8 sums, since each waits for its own last step. */
    enum { FEWEST_SUMS = 8, MOST_SUMS = (int)DNL_PORTABLE_MR * DNL_PORTABLE_VECTORS };
    const double per_vector = dnl_portable_cycles_per_vector(self, dnl_sums_integers(p));
    int64_t vectors = dnl_div_up(p->n, self->lanes);
    int64_t row_tiles = p->m / DNL_PORTABLE_MR, rest = p->m % DNL_PORTABLE_MR;
    double full = (double)row_tiles * (double)dnl_div_up(vectors, DNL_PORTABLE_VECTORS);
    double last = rest ? (double)dnl_div_up(vectors, dnl_outer_width(rest)) : 0;
    double sums = full * (int)(vectors == 1 ? FEWEST_SUMS : MOST_SUMS) +
                  last * (int)(rest > 4 ? MOST_SUMS : FEWEST_SUMS);
    tile->mr = DNL_PORTABLE_MR;
    while (tile->nr < dnl_min(p->n, (int64_t)dnl_outer_width(p->m) * self->lanes))
        tile->nr *= 2;
    tile->cycles = sums * per_vector * (double)dnl_div_up(p->k, tile->format.group) +
                   (full + last) * (double)DNL_OUTER_TILE_CYCLES;
}

DNL_COLD static void dnl_choose_portable_dot(const dnl_backend *self, const dnl_product *p,
                                             dnl_tile *tile)
{
    const double scalar_step = 4; /* in steps of vectors, for a k that fills none */
    const double per_vector = dnl_portable_cycles_per_vector(self, false);
    tile->mr = p->n == 1 ? DNL_DOT_SUMS : DNL_DOT_SUMS / 2;
    double tiles = (double)dnl_div_up(p->m, tile->mr) *
                   (double)dnl_div_up(p->n, dnl_dot_width(dnl_min(p->m, tile->mr)));
    double steps =
        p->k < self->lanes ? scalar_step * (double)p->k : (double)dnl_div_up(p->k, self->lanes);
    tile->cycles = tiles * (steps * (DNL_DOT_SUMS + 1) * per_vector + (double)DNL_DOT_TILE_CYCLES);
}

DNL_COLD static bool dnl_portable_tile(const dnl_backend *self, const dnl_product *product,
                                       dnl_tile *tile)
{
    const dnl_format floats = {DNL_F32, DNL_F32, 1}, pairs = {DNL_S16, DNL_S16, 2};
    tile->format = dnl_sums_integers(product) ? pairs : floats;
    tile->nr = DNL_PORTABLE_VECTORS * self->lanes;
    tile->granule = 0;
    tile->chains = 1;
    tile->seeds = product->method == DNL_METHOD_BROADCAST;
    if (product->method == DNL_METHOD_BROADCAST)
        dnl_choose_portable_outer(self, product, tile);
    else if (product->method == DNL_METHOD_DOT && !dnl_sums_integers(product))
        dnl_choose_portable_dot(self, product, tile);
    else
        return false;
    return true;
}

static const dnl_order *dnl_find_plain_store(const dnl_script *script, bool is_product)
{
    if (script->count != (is_product ? 1 : 2))
        return NULL;
    const dnl_order *store = &script->orders[script->count - 1];
    bool has_source = is_product || script->orders[0].op == DNL_LANE_LOAD;
    bool is_plain = store->op == DNL_LANE_STORE && store->size == 4 && store->layout.col == 4;
    return has_source && is_plain ? store : NULL;
}

DNL_COLD static void dnl_portable_build(dnl_backend *self, const dnl_kernel_desc *desc,
                                        dnl_kernel *built)
{
    const bool is_product = desc->method != DNL_METHOD_MAP && desc->method != DNL_METHOD_TRANSPOSE;
    dnl_portable_kernel *kernel =
        (dnl_portable_kernel *)dnl_arena_take(self->arena, sizeof(dnl_portable_kernel));
    built->run = is_product ? dnl_portable_product : dnl_portable_map;
    built->state = kernel;
    if (!kernel)
        return;

    kernel->script.lanes = self->lanes;
    kernel->script.avx2 = DNL_PORTABLE_AVX2 && self->lanes == 8;
    dnl_write_script(&kernel->script, desc, self->arena);
    kernel->method = desc->method;
    kernel->cols = desc->cols;
    kernel->plain_store = dnl_find_plain_store(&kernel->script, is_product);
    kernel->patch_rows = is_product ? dnl_product_patch_rows(kernel, desc->mr)
                                    : dnl_map_patch_rows(kernel, desc->rows);
    if (!is_product)
        return;

    kernel->a = desc->layout[DNL_SLOT_A];
    kernel->b = desc->layout[DNL_SLOT_B];
    kernel->partial = desc->layout[DNL_SLOT_PARTIAL];
    kernel->k = desc->k / desc->format.group;
    kernel->mr = desc->mr;
    kernel->b_panel = desc->b_panel;
    while (1 << kernel->nr_log2 < desc->nr)
        kernel->nr_log2++;
    for (int v = 0; v < DNL_WIDEST_SHAPE && v * self->lanes < desc->cols; v++)
        kernel->b_vectors[v] = dnl_b_column(kernel, v * self->lanes);
    kernel->partial_step = desc->partial_step;
    kernel->batch = desc->batch;
    kernel->seed.slot = desc->seed;
    kernel->seed.layout = desc->layout[desc->seed];
    kernel->pairs = dnl_is_integer(desc->format.a);
    kernel->resumes = desc->resumes;
}

static void dnl_portable_backend(dnl_backend *backend, const dnl_cpu *cpu, dnl_arena *arena)
{
    backend->isa = DNL_ISA_PORTABLE;
    backend->lanes = dnl_vector_lanes(DNL_PORTABLE_AVX2 && (cpu->features & DNL_CPU_AVX2));
    backend->live_values = DNL_BLOCK_REGISTERS - 1;
    backend->rounds_bf16 = false;
    backend->cpu = cpu;
    backend->arena = arena;
    backend->tile = dnl_portable_tile;
    backend->build = dnl_portable_build;
}

#endif

#if DNL_JIT

/* ================================================================================================
 * src/x86/code.h
 * ============================================================================================= */

/* The buffer that machine code is written into.
 *
 * Code grows up from the middle and its constants grow down, so the distance from an instruction to
 * a constant is known as soon as it is written:
 *
 *     [ free | constants | code | free ]
 *                        ^ origin
 */
#ifndef DNL_X86_CODE_H
#define DNL_X86_CODE_H

enum {
    DNL_FIRST_CODE_BYTES = 16384, /* enough for most ops, so that the buffer seldom moves */
    DNL_LONGEST_INSTRUCTION = 16
};

typedef struct dnl_x86 {
    dnl_arena *arena;
    uint8_t *origin;
    int half;      /* the room on each side of the origin */
    int size;      /* bytes of code */
    int constants; /* bytes of constants */
    int width;     /* bytes in a vector: 32 selects VEX and AVX2, 64 selects EVEX and AVX-512 */
    /* Sticky: why the code is unusable. Emitters carry on regardless, so nobody checks but the last
     * caller. */
    const char *error;
    uint8_t sink[DNL_LONGEST_INSTRUCTION]; /* takes the instructions once memory has run out */
} dnl_x86;

/* Labels for a listing of the code: a phase (by printf's rules), the start of a kernel, and the
 * finished whole. Only tools/explain.c defines them, so they cost the library nothing. */
#ifndef DNL_MARK
#define DNL_MARK(x, ...) ((void)0)
#define DNL_MARK_KERNEL(backend, desc) ((void)0)
#define DNL_MARK_FINISHED(backend) ((void)0)
#endif

DNL_COLD static void dnl_x86_fail(dnl_x86 *x, const char *error)
{
    if (!x->error)
        x->error = error;
}

DNL_COLD static bool dnl_x86_grow(dnl_x86 *x)
{
    int half = x->half ? 2 * x->half : (int)DNL_FIRST_CODE_BYTES;
    uint8_t *buffer =
        x->error ? NULL : (uint8_t *)dnl_arena_aligned(x->arena, 2 * (int64_t)half, 1);
    if (!buffer) {
        dnl_x86_fail(x, "out of memory");
        return false;
    }
    if (x->origin)
        memcpy(buffer + half - x->constants, x->origin - x->constants,
               (size_t)x->constants + (size_t)x->size);
    x->origin = buffer + half;
    x->half = half;
    return true;
}

/* An emitter writes one instruction between a begin and an end. */
static inline uint8_t *dnl_x86_begin(dnl_x86 *x)
{
    if (x->size + DNL_LONGEST_INSTRUCTION > x->half)
        dnl_x86_grow(x);
    return x->error ? x->sink : x->origin + x->size;
}

static inline void dnl_x86_end(dnl_x86 *x, const uint8_t *end)
{
    if (!x->error)
        x->size = (int)(end - x->origin);
}

/* Appends the low `bytes` bytes of a number, least significant first. */
static inline uint8_t *dnl_put(uint8_t *at, int64_t value, int bytes)
{
    for (int i = 0; i < bytes; i++)
        *at++ = (uint8_t)((uint64_t)value >> 8 * i);
    return at;
}

/* Stores a constant whose size is a power of two, once, and returns its offset from the origin. */
static int dnl_x86_intern(dnl_x86 *x, const void *data, int size)
{
    for (int depth = size; depth <= x->constants; depth += size)
        if (x->origin[-depth] == *(const uint8_t *)data &&
            memcmp(x->origin - depth, data, (size_t)size) == 0)
            return -depth;

    int depth = (int)dnl_round_up(x->constants + size, size);
    if (depth > x->half && !dnl_x86_grow(x))
        return 0;
    memset(x->origin - depth, 0, (size_t)(depth - x->constants));
    memcpy(x->origin - depth, data, (size_t)size);
    x->constants = depth;
    return -depth;
}

#endif

/* ================================================================================================
 * src/x86/instructions.h
 * ============================================================================================= */

/* The x86 instructions that the generators use, as data. Intel's manual writes a row such as
 * VADDPS as "VEX.0F.W0 58 /r". */
#ifndef DNL_X86_INSTRUCTIONS_H
#define DNL_X86_INSTRUCTIONS_H

/* The mandatory prefix and the opcode map, numbered as VEX and EVEX number them. */
enum { DNL_X86_NP, DNL_X86_66, DNL_X86_F3, DNL_X86_F2 };
enum { DNL_X86_PLAIN, DNL_X86_0F, DNL_X86_0F38, DNL_X86_0F3A };

enum { DNL_X86_VEX = 1, DNL_X86_EVEX = 2, DNL_X86_BOTH = 3 };

/* The bytes that a memory operand covers, which is also the unit of EVEX's one-byte displacement:
 * a number, or a share of the vector. */
enum { DNL_X86_FULL = -1, DNL_X86_HALF = -2, DNL_X86_QUARTER = -4 };

/* `digit` is an opcode extension that takes the place of the register operand, or -1.
 * A name that ends in _TO writes its r/m operand. */
/* clang-format off */
#define DNL_X86_VECTOR_INSTRUCTIONS(ROW) \
    /*  name            prefix map  opcode digit W encodings memory */ \
    ROW(VMOVUPS,        NP, 0F,   0x10, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VMOVUPS_TO,     NP, 0F,   0x11, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VMOVDQU8,       F2, 0F,   0x6F, -1, 0, EVEX, DNL_X86_FULL) \
    ROW(VMOVDQU16,      F2, 0F,   0x6F, -1, 1, EVEX, DNL_X86_FULL) \
    ROW(VMOVDQU16_TO,   F2, 0F,   0x7F, -1, 1, EVEX, DNL_X86_FULL) \
    ROW(VMASKMOVPS,     66, 0F38, 0x2C, -1, 0, VEX,  DNL_X86_FULL) \
    ROW(VBROADCASTSS,   66, 0F38, 0x18, -1, 0, BOTH, 4) \
    ROW(VPBROADCASTW,   66, 0F38, 0x79, -1, 0, BOTH, 2) \
    ROW(VPBROADCASTB,   66, 0F38, 0x78, -1, 0, BOTH, 1) \
    ROW(KMOVQ,          NP, 0F,   0x90, -1, 1, VEX,  8) \
    /* Floating point */ \
    ROW(VADDPS,         NP, 0F,   0x58, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VSUBPS,         NP, 0F,   0x5C, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VMULPS,         NP, 0F,   0x59, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VDIVPS,         NP, 0F,   0x5E, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VMINPS,         NP, 0F,   0x5D, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VMAXPS,         NP, 0F,   0x5F, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VSQRTPS,        NP, 0F,   0x51, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VROUNDPS,       66, 0F3A, 0x08, -1, 0, BOTH, DNL_X86_FULL) /* EVEX: vrndscaleps */ \
    ROW(VFMADD132PS,    66, 0F38, 0x98, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VFMADD213PS,    66, 0F38, 0xA8, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VFMADD231PS,    66, 0F38, 0xB8, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VFNMADD132PS,   66, 0F38, 0x9C, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VFNMADD213PS,   66, 0F38, 0xAC, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VFNMADD231PS,   66, 0F38, 0xBC, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VCMPPS,         NP, 0F,   0xC2, -1, 0, BOTH, DNL_X86_FULL) /* EVEX: into a mask */ \
    ROW(VBLENDVPS,      66, 0F3A, 0x4A, -1, 0, VEX,  DNL_X86_FULL) \
    ROW(VBLENDMPS,      66, 0F38, 0x65, -1, 0, EVEX, DNL_X86_FULL) \
    /* Bits and integers */ \
    ROW(VANDPS,         NP, 0F,   0x54, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VORPS,          NP, 0F,   0x56, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VXORPS,         NP, 0F,   0x57, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPADDD,         66, 0F,   0xFE, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPSUBD,         66, 0F,   0xFA, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPSUBW,         66, 0F,   0xF9, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPTESTNMD,      F3, 0F38, 0x27, -1, 0, EVEX, DNL_X86_FULL) \
    ROW(VPMULLD,        66, 0F38, 0x40, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPMINSD,        66, 0F38, 0x39, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPMAXSD,        66, 0F38, 0x3D, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPSRLD,         66, 0F,   0x72,  2, 0, BOTH, DNL_X86_FULL) \
    ROW(VPSRAD,         66, 0F,   0x72,  4, 0, BOTH, DNL_X86_FULL) \
    ROW(VPSLLD,         66, 0F,   0x72,  6, 0, BOTH, DNL_X86_FULL) \
    /* Dot products within each lane */ \
    ROW(VPMADDWD,       66, 0F,   0xF5, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPDPBUSD,       66, 0F38, 0x50, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VDPBF16PS,      F3, 0F38, 0x52, -1, 0, EVEX, DNL_X86_FULL) \
    /* Conversions */ \
    ROW(VCVTTPS2DQ,     F3, 0F,   0x5B, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VCVTDQ2PS,      NP, 0F,   0x5B, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VCVTPH2PS,      66, 0F38, 0x13, -1, 0, BOTH, DNL_X86_HALF) \
    ROW(VCVTPS2PH_TO,   66, 0F3A, 0x1D, -1, 0, BOTH, DNL_X86_HALF) \
    ROW(VCVTNE2PS2BF16, F2, 0F38, 0x72, -1, 0, EVEX, DNL_X86_FULL) \
    ROW(VPMOVZXWD,      66, 0F38, 0x33, -1, 0, BOTH, DNL_X86_HALF) \
    ROW(VPMOVSXWD,      66, 0F38, 0x23, -1, 0, BOTH, DNL_X86_HALF) \
    ROW(VPMOVZXBW,      66, 0F38, 0x30, -1, 0, BOTH, DNL_X86_HALF) \
    ROW(VPMOVSXBW,      66, 0F38, 0x20, -1, 0, BOTH, DNL_X86_HALF) \
    ROW(VPMOVZXBD,      66, 0F38, 0x31, -1, 0, BOTH, DNL_X86_QUARTER) \
    ROW(VPMOVSXBD,      66, 0F38, 0x21, -1, 0, BOTH, DNL_X86_QUARTER) \
    ROW(VPMOVDW_TO,     F3, 0F38, 0x33, -1, 0, EVEX, DNL_X86_HALF) \
    ROW(VPMOVDB_TO,     F3, 0F38, 0x31, -1, 0, EVEX, DNL_X86_QUARTER) \
    /* Shuffles */ \
    ROW(VUNPCKLPS,      NP, 0F,   0x14, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VUNPCKHPS,      NP, 0F,   0x15, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPUNPCKLBW,     66, 0F,   0x60, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPUNPCKHBW,     66, 0F,   0x68, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPUNPCKLWD,     66, 0F,   0x61, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPUNPCKHWD,     66, 0F,   0x69, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VSHUFPS,        NP, 0F,   0xC6, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPSHUFB,        66, 0F38, 0x00, -1, 0, VEX,  DNL_X86_FULL) \
    ROW(VPERMPS,        66, 0F38, 0x16, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPERMI2PS,      66, 0F38, 0x77, -1, 0, EVEX, DNL_X86_FULL) \
    ROW(VPERMQ,         66, 0F3A, 0x00, -1, 1, VEX,  DNL_X86_FULL) \
    ROW(VPERM2F128,     66, 0F3A, 0x06, -1, 0, VEX,  DNL_X86_FULL) \
    ROW(VSHUFF32X4,     66, 0F3A, 0x23, -1, 0, EVEX, DNL_X86_FULL) \
    /* Parts of a vector */ \
    ROW(VINSERTF128,    66, 0F3A, 0x18, -1, 0, BOTH, 16) /* EVEX: vinsertf32x4 */ \
    ROW(VINSERTF32X8,   66, 0F3A, 0x1A, -1, 0, EVEX, 32) \
    ROW(VEXTRACTF128_TO,66, 0F3A, 0x19, -1, 0, BOTH, 16) /* EVEX: vextractf32x4 */ \
    ROW(VPINSRB,        66, 0F3A, 0x20, -1, 0, BOTH, 1) \
    ROW(VPINSRW,        66, 0F,   0xC4, -1, 0, BOTH, 2) \
    ROW(VPINSRD,        66, 0F3A, 0x22, -1, 0, BOTH, 4) \
    ROW(VPINSRQ,        66, 0F3A, 0x22, -1, 1, BOTH, 8) \
    ROW(VPEXTRB_TO,     66, 0F3A, 0x14, -1, 0, BOTH, 1) \
    ROW(VPEXTRW_TO,     66, 0F3A, 0x15, -1, 0, BOTH, 2) \
    ROW(VPEXTRD_TO,     66, 0F3A, 0x16, -1, 0, BOTH, 4) \
    ROW(VPEXTRQ_TO,     66, 0F3A, 0x16, -1, 1, BOTH, 8) \
    /* Tiles */ \
    ROW(LDTILECFG,      NP, 0F38, 0x49,  0, 0, VEX,  64) \
    ROW(TILERELEASE,    NP, 0F38, 0x49,  0, 0, VEX,  64) \
    ROW(TILEZERO,       F2, 0F38, 0x49, -1, 0, VEX,  64) \
    ROW(TILELOADD,      F2, 0F38, 0x4B, -1, 0, VEX,  64) \
    ROW(TILELOADDT1,    66, 0F38, 0x4B, -1, 0, VEX,  64) \
    ROW(TILESTORED_TO,  F3, 0F38, 0x4B, -1, 0, VEX,  64) \
    ROW(TDPBF16PS,      F3, 0F38, 0x5C, -1, 0, VEX,  64) \
    ROW(TDPFP16PS,      F2, 0F38, 0x5C, -1, 0, VEX,  64) \
    ROW(TDPBSSD,        F2, 0F38, 0x5E, -1, 0, VEX,  64) \
    ROW(TDPBSUD,        F3, 0F38, 0x5E, -1, 0, VEX,  64) \
    ROW(TDPBUSD,        66, 0F38, 0x5E, -1, 0, VEX,  64) \
    ROW(TDPBUUD,        NP, 0F38, 0x5E, -1, 0, VEX,  64)

/* A name that ends in _I takes a 32-bit immediate. */
#define DNL_X86_SCALAR_INSTRUCTIONS(ROW) \
    /*  name        map    opcode digit W */ \
    ROW(MOV,        PLAIN, 0x8B, -1, 1) \
    ROW(MOV_TO,     PLAIN, 0x89, -1, 1) \
    ROW(MOV_I,      PLAIN, 0xC7,  0, 1) \
    ROW(LEA,        PLAIN, 0x8D, -1, 1) \
    ROW(ADD,        PLAIN, 0x03, -1, 1) \
    ROW(ADD_I,      PLAIN, 0x81,  0, 1) \
    ROW(SUB,        PLAIN, 0x2B, -1, 1) \
    ROW(SUB_I,      PLAIN, 0x81,  5, 1) \
    ROW(AND_I,      PLAIN, 0x81,  4, 1) \
    ROW(CMP,        PLAIN, 0x3B, -1, 1) \
    ROW(CMP_I,      PLAIN, 0x81,  7, 1) \
    ROW(CMOVL,      0F,    0x4C, -1, 1) \
    ROW(CMOVG,      0F,    0x4F, -1, 1) \
    ROW(IMUL_I,     PLAIN, 0x69, -1, 1) \
    ROW(PUSH,       PLAIN, 0xFF,  6, 0) \
    ROW(POP,        PLAIN, 0x8F,  0, 0) \
    ROW(PREFETCHT1, 0F,    0x18,  2, 0)

#define DNL_OP_NAME(name, ...) DNL_##name,
typedef enum dnl_vector_op { DNL_X86_VECTOR_INSTRUCTIONS(DNL_OP_NAME) DNL_VECTOR_OPS } dnl_vector_op;
#undef DNL_OP_NAME
#define DNL_OP_NAME(name, ...) DNL_X_##name,
typedef enum dnl_scalar_op { DNL_X86_SCALAR_INSTRUCTIONS(DNL_OP_NAME) DNL_SCALAR_OPS } dnl_scalar_op;
#undef DNL_OP_NAME

typedef struct dnl_instruction {
    uint8_t prefix, map, opcode;
    int8_t digit;
    uint8_t w, encodings;
    int8_t memory;
} dnl_instruction;

#define DNL_OP_ROW(name, prefix, map, opcode, digit, w, encodings, memory) \
    {DNL_X86_##prefix, DNL_X86_##map, opcode, digit, w, DNL_X86_##encodings, memory},
static const dnl_instruction dnl_vector_ops[] = {DNL_X86_VECTOR_INSTRUCTIONS(DNL_OP_ROW)};
#undef DNL_OP_ROW
#define DNL_OP_ROW(name, map, opcode, digit, w) {DNL_X86_NP, DNL_X86_##map, opcode, digit, w, 0, 1},
static const dnl_instruction dnl_scalar_ops[] = {DNL_X86_SCALAR_INSTRUCTIONS(DNL_OP_ROW)};
#undef DNL_OP_ROW
/* clang-format on */

#endif

/* ================================================================================================
 * src/x86/encoder.h
 * ============================================================================================= */

/* Turns a row of the instruction table and its operands into bytes.
 *
 * Every instruction is a prefix, an opcode, and a ModRM byte that names a register ("reg") and a
 * register or memory ("r/m"). Vector instructions name a third register ("vvvv") in the prefix. The
 * emitters take their operands in Intel's order, destination first, and are named for them: v is a
 * vector register, t a tile, r a general register, m an r/m operand and i an immediate. */
#ifndef DNL_X86_ENCODER_H
#define DNL_X86_ENCODER_H

/* clang-format off */
enum {
    DNL_RAX, DNL_RCX, DNL_RDX, DNL_RBX, DNL_RSP, DNL_RBP, DNL_RSI, DNL_RDI,
    DNL_R8,  DNL_R9,  DNL_R10, DNL_R11, DNL_R12, DNL_R13, DNL_R14, DNL_R15,
    DNL_NO_INDEX = DNL_RSP /* the one register that cannot be an index says that there is none */
};
/* clang-format on */

/* ---- Operands -------------------------------------------------------------------------------- */

enum { DNL_IN_REGISTER, DNL_IN_MEMORY, DNL_IN_CONSTANTS };

/* An r/m operand, with the options of the instruction that uses it. */
typedef struct dnl_rm {
    uint8_t place;
    uint8_t base; /* the register itself, or the base of an address */
    uint8_t index, shift;
    uint8_t mask;   /* EVEX: the mask register, or 0 */
    bool zeroing;   /* EVEX: masked lanes become zero */
    bool broadcast; /* EVEX: one 32-bit element in memory fills the vector */
    uint8_t width;  /* the instruction's vector bytes, or 0 for the full width */
    int64_t offset;
} dnl_rm;

static inline dnl_rm dnl_reg(int reg)
{
    dnl_rm rm = {DNL_IN_REGISTER, (uint8_t)reg, DNL_NO_INDEX, 0, 0, false, false, 0, 0};
    return rm;
}

/* [base + (index << shift) + offset] */
static inline dnl_rm dnl_indexed(int base, int index, int shift, int64_t offset)
{
    dnl_rm rm = {DNL_IN_MEMORY, (uint8_t)base, (uint8_t)index, (uint8_t)shift, 0, false, false, 0,
                 offset};
    return rm;
}

static inline dnl_rm dnl_mem(int base, int64_t offset)
{
    return dnl_indexed(base, DNL_NO_INDEX, 0, offset);
}

static inline dnl_rm dnl_moved(dnl_rm rm, int64_t bytes)
{
    rm.offset += bytes;
    return rm;
}

static inline dnl_rm dnl_sized(dnl_rm rm, int width)
{
    rm.width = (uint8_t)width;
    return rm;
}

static inline dnl_rm dnl_masked(dnl_rm rm, int mask, bool zeroing)
{
    rm.mask = (uint8_t)mask;
    rm.zeroing = zeroing && mask;
    return rm;
}

static inline dnl_rm dnl_broadcast(dnl_rm rm)
{
    rm.broadcast = true;
    return rm;
}

static dnl_rm dnl_x86_constant(dnl_x86 *x, const void *data, int size)
{
    dnl_rm rm = dnl_mem(0, dnl_x86_intern(x, data, size));
    rm.place = DNL_IN_CONSTANTS;
    return rm;
}

/* ---- Bytes ----------------------------------------------------------------------------------- */

static inline bool dnl_fits(int64_t value, int bytes)
{
    int64_t limit = (int64_t)1 << (8 * bytes - 1);
    return value >= -limit && value < limit;
}

static inline uint8_t *dnl_put_32(dnl_x86 *x, uint8_t *at, int64_t value)
{
    if (!dnl_fits(value, 4))
        dnl_x86_fail(x, "a stride is too large for generated code");
    return dnl_put(at, value, 4);
}

/* ModRM is mod:2 reg:3 rm:3. mod 3 is a register, and mod 0 to 2 are memory with a displacement of
 * 0, 1 or 4 bytes, of which the 1-byte form counts in `unit`s. Two values of rm are escapes: 4
 * brings a SIB byte, shift:2 index:3 base:3, and 5 with mod 0 is relative to the next instruction,
 * which starts after `trailing` more bytes. */
static inline uint8_t *dnl_put_modrm(dnl_x86 *x, uint8_t *at, int reg, dnl_rm rm, int unit,
                                     int trailing)
{
    int base = rm.base & 7, middle = (reg & 7) << 3;
    if (rm.place == DNL_IN_REGISTER)
        return dnl_put(at, 3 << 6 | middle | base, 1);
    if (rm.place == DNL_IN_CONSTANTS) {
        int64_t next = x->error ? 0 : at + 5 + trailing - x->origin;
        return dnl_put_32(x, dnl_put(at, middle | 5, 1), rm.offset - next);
    }

    bool sib = rm.index != DNL_NO_INDEX || base == 4;
    bool one_byte = (rm.offset & (unit - 1)) == 0 && rm.offset >= (int64_t)-128 * unit &&
                    rm.offset < (int64_t)128 * unit;
    int mod = rm.offset == 0 && base != 5 ? 0 : one_byte ? 1 : 2;
    at = dnl_put(at, mod << 6 | middle | (sib ? 4 : base), 1);
    if (sib)
        at = dnl_put(at, rm.shift << 6 | (rm.index & 7) << 3 | base, 1);
    if (mod == 1)
        return dnl_put(at, (int)rm.offset / unit, 1);
    return mod == 2 ? dnl_put_32(x, at, rm.offset) : at;
}

/* ModRM has three bits for each register. The fourth bits go in the prefix, as R (reg), X (index)
 * and B (base). Where r/m is a vector register, X is its fifth bit. */
static inline int dnl_rxb(int reg, dnl_rm rm)
{
    int x = rm.place == DNL_IN_REGISTER ? rm.base >> 4 : rm.index >> 3;
    return (reg >> 3 & 1) << 2 | x << 1 | (rm.base >> 3 & 1);
}

enum { DNL_NO_IMMEDIATE = -1 };

/* Both vector prefixes store their register bits inverted. L is the width, pp the mandatory prefix.
 *
 *     VEX   C4 | R X B map:5      | W vvvv L pp      or, if X, B and W are 0 and the map is 0F,
 *           C5 | R vvvv L pp
 *     EVEX  62 | R X B R' 0 map:3 | W vvvv 1 pp | zeroing L:2 broadcast V' mask:3
 *
 * R' and V' are the fifth bits of reg and vvvv. */
static void dnl_x86_vvmi(dnl_x86 *x, dnl_vector_op op, int reg, int vvvv, dnl_rm rm, int immediate)
{
    const dnl_instruction *row = &dnl_vector_ops[op];
    int width = rm.width ? rm.width : x->width, length = width / 32, unit = 1;
    int rxb = dnl_rxb(reg, rm) ^ 7;
    int second = row->w << 7 | (~vvvv & 15) << 3 | row->prefix;
    uint8_t *at = dnl_x86_begin(x);

    if (row->encodings == DNL_X86_EVEX || (row->encodings == DNL_X86_BOTH && x->width == 64)) {
        *at++ = 0x62;
        *at++ = (uint8_t)(rxb << 5 | (~reg & 16) | row->map);
        *at++ = (uint8_t)(second | 4);
        *at++ = (uint8_t)(rm.zeroing << 7 | length << 5 | rm.broadcast << 4 | (~vvvv & 16) >> 1 |
                          rm.mask);
        unit = rm.broadcast ? 4 : row->memory > 0 ? row->memory : width >> -row->memory / 2;
    } else if ((rxb & 3) == 3 && !row->w && row->map == DNL_X86_0F) {
        *at++ = 0xC5;
        *at++ = (uint8_t)((rxb & 4) << 5 | second | length << 2);
    } else {
        *at++ = 0xC4;
        *at++ = (uint8_t)(rxb << 5 | row->map);
        *at++ = (uint8_t)(second | length << 2);
    }
    *at++ = row->opcode;
    at = dnl_put_modrm(x, at, reg, rm, unit, immediate != DNL_NO_IMMEDIATE);
    if (immediate != DNL_NO_IMMEDIATE)
        *at++ = (uint8_t)immediate;
    dnl_x86_end(x, at);
}

/* The REX prefix, 0100 W R X B, widens the operands to 64 bits and carries the fourth bits. */
static void dnl_x86_scalar(dnl_x86 *x, dnl_scalar_op op, int reg, dnl_rm rm, int64_t immediate,
                           int immediate_bytes)
{
    const dnl_instruction *row = &dnl_scalar_ops[op];
    int rex = row->w << 3 | dnl_rxb(reg, rm);
    uint8_t *at = dnl_x86_begin(x);
    if (rex)
        *at++ = (uint8_t)(0x40 | rex);
    if (row->map == DNL_X86_0F)
        *at++ = 0x0F;
    *at++ = row->opcode;
    at = dnl_put_modrm(x, at, row->digit < 0 ? reg : row->digit, rm, 1, immediate_bytes);
    dnl_x86_end(x, immediate_bytes ? dnl_put_32(x, at, immediate) : at);
}

/* ---- One emitter for each operand shape ------------------------------------------------------ */

static inline void dnl_x86_vvm(dnl_x86 *x, dnl_vector_op op, int to, int a, dnl_rm b)
{
    dnl_x86_vvmi(x, op, to, a, b, DNL_NO_IMMEDIATE);
}

static inline void dnl_x86_vvv(dnl_x86 *x, dnl_vector_op op, int to, int a, int b)
{
    dnl_x86_vvm(x, op, to, a, dnl_reg(b));
}

static inline void dnl_x86_vm(dnl_x86 *x, dnl_vector_op op, int to, dnl_rm from)
{
    dnl_x86_vvm(x, op, to, 0, from);
}

/* A row with a digit has no room for a register in ModRM, so its destination goes in vvvv. */
static inline void dnl_x86_vmi(dnl_x86 *x, dnl_vector_op op, int to, dnl_rm from, int immediate)
{
    int digit = (int)dnl_vector_ops[op].digit;
    dnl_x86_vvmi(x, op, digit < 0 ? to : digit, digit < 0 ? 0 : to, from, immediate);
}

static inline void dnl_x86_mv(dnl_x86 *x, dnl_vector_op op, dnl_rm to, int from)
{
    dnl_x86_vvm(x, op, from, 0, to);
}

static inline void dnl_x86_mvi(dnl_x86 *x, dnl_vector_op op, dnl_rm to, int from, int immediate)
{
    dnl_x86_vvmi(x, op, from, 0, to, immediate);
}

/* Tile instructions have no width, and say so as those on 16 bytes do. */
static inline void dnl_x86_tm(dnl_x86 *x, dnl_vector_op op, int tile, dnl_rm rm)
{
    dnl_x86_vm(x, op, tile, dnl_sized(rm, 16));
}

static inline void dnl_x86_t(dnl_x86 *x, dnl_vector_op op, int tile)
{
    dnl_x86_tm(x, op, tile, dnl_reg(0));
}

/* Unlike a vector instruction, a tile multiply has its last operand in vvvv. */
static inline void dnl_x86_ttt(dnl_x86 *x, dnl_vector_op op, int to, int a, int b)
{
    dnl_x86_vvm(x, op, to, b, dnl_sized(dnl_reg(a), 16));
}

static inline void dnl_x86_rm(dnl_x86 *x, dnl_scalar_op op, int to, dnl_rm from)
{
    dnl_x86_scalar(x, op, to, from, 0, 0);
}

static inline void dnl_x86_mr(dnl_x86 *x, dnl_scalar_op op, dnl_rm to, int from)
{
    dnl_x86_scalar(x, op, from, to, 0, 0);
}

static inline void dnl_x86_m(dnl_x86 *x, dnl_scalar_op op, dnl_rm rm)
{
    dnl_x86_scalar(x, op, 0, rm, 0, 0);
}

static inline void dnl_x86_mi(dnl_x86 *x, dnl_scalar_op op, dnl_rm to, int64_t immediate)
{
    dnl_x86_scalar(x, op, 0, to, immediate, 4);
}

static inline void dnl_x86_ri(dnl_x86 *x, dnl_scalar_op op, int to, int64_t immediate)
{
    dnl_x86_mi(x, op, dnl_reg(to), immediate);
}

static inline void dnl_x86_rmi(dnl_x86 *x, dnl_scalar_op op, int to, dnl_rm from, int64_t immediate)
{
    dnl_x86_scalar(x, op, to, from, immediate, 4);
}

/* Instructions without operands, as their bytes, the first in the lowest place. */
typedef enum dnl_bare_op {
    DNL_X_RET = 0xC3,
    DNL_X_INT3 = 0xCC,
    DNL_X_VZEROUPPER = 0x77F8C5
} dnl_bare_op;

static void dnl_x86_bare(dnl_x86 *x, dnl_bare_op op)
{
    uint8_t *at = dnl_x86_begin(x);
    for (unsigned bytes = (unsigned)op; bytes; bytes >>= 8)
        *at++ = (uint8_t)bytes;
    dnl_x86_end(x, at);
}

/* ---- Jumps ----------------------------------------------------------------------------------- */

/* The second opcode byte of each conditional jump. */
typedef enum dnl_condition {
    DNL_ALWAYS,
    DNL_IF_BELOW = 0x82,
    DNL_IF_ZERO = 0x84,
    DNL_IF_NOT_ZERO = 0x85,
    DNL_IF_LESS = 0x8C,
    DNL_IF_GREATER = 0x8F
} dnl_condition;

typedef int dnl_label; /* an offset in the code */

static inline dnl_label dnl_x86_here(const dnl_x86 *x)
{
    return x->size;
}

static void dnl_x86_jump(dnl_x86 *x, dnl_condition condition, dnl_label target)
{
    uint8_t *start = dnl_x86_begin(x);
    uint8_t *at = condition ? dnl_put(start, condition << 8 | 0x0F, 2) : dnl_put(start, 0xE9, 1);
    dnl_x86_end(x, dnl_put(at, target - (x->size + (at - start) + 4), 4));
}

static inline void dnl_x86_call(dnl_x86 *x, dnl_label target)
{
    uint8_t *at = dnl_put(dnl_x86_begin(x), 0xE8, 1);
    dnl_x86_end(x, dnl_put(at, target - (x->size + 5), 4));
}

/* Jumps to wherever dnl_x86_land is given the result. */
static dnl_label dnl_x86_jump_ahead(dnl_x86 *x, dnl_condition condition)
{
    dnl_x86_jump(x, condition, 0);
    return dnl_x86_here(x);
}

static void dnl_x86_land(dnl_x86 *x, dnl_label jump)
{
    if (!x->error)
        dnl_put(x->origin + jump - 4, x->size - jump, 4);
}

#endif

/* ================================================================================================
 * src/x86/generator.h
 * ============================================================================================= */

/* What the parts of the kernel generator share: the roles of the registers, the stack frame, the
 * addresses of operands, and counted loops. */
#ifndef DNL_X86_GENERATOR_H
#define DNL_X86_GENERATOR_H

/* General registers. A kernel that does not prefetch saves none of them under System V. */
enum {
    DNL_CALL = DNL_RDI, /* the dnl_call */
    DNL_ROW = DNL_RSI,  /* the first row of the tile */
    DNL_COL = DNL_R8,   /* and its first column */
    DNL_A = DNL_R9,     /* these two walk along k */
    DNL_B = DNL_R10,
    DNL_COUNTER = DNL_R11, /* of the innermost loop */
    DNL_TEMP = DNL_RCX,
    DNL_TERMS = DNL_RAX, /* in the batch loop: the terms left, and the next dnl_pair */
    DNL_PAIR = DNL_RDX,
    DNL_B_COPY = DNL_RDX, /* with a single term: where B is being packed to */
    DNL_LOADS = DNL_RAX,  /* outside it: the addresses that the epilogue reads and writes */
    DNL_STORES = DNL_RDX,
    DNL_AHEAD = DNL_RBX, /* the next line to prefetch, and the end of its row */
    DNL_AHEAD_END = DNL_R12
};

/* Mask registers. */
enum { DNL_MASK_COLS = 1, DNL_MASK_K = 2, DNL_MASK_SELECT = 3, DNL_MASK_COMB = 4 };

enum { DNL_MAX_VECTORS = 32 };

/* The stack frame, from a 64-byte boundary. */
enum {
    DNL_FRAME_TILE = 0, /* the tile, while a long epilogue loops over it */
    DNL_FRAME_SAVED = DNL_FRAME_TILE + DNL_MAX_VECTORS * 64, /* Win64's xmm6 to xmm15 */
    DNL_FRAME_REGION = DNL_FRAME_SAVED + 10 * 16,            /* the region being prefetched */
    DNL_FRAME_ROWS_AHEAD = DNL_FRAME_REGION + 8,             /* and the rows left in it */
    DNL_FRAME_BYTES = (DNL_FRAME_ROWS_AHEAD + 8 + 63) / 64 * 64
};

static inline dnl_rm dnl_local(int offset)
{
    return dnl_mem(DNL_RSP, offset);
}

#define DNL_ARGUMENT(field) dnl_mem(DNL_CALL, offsetof(dnl_call, field))

typedef struct dnl_generator {
    dnl_x86 *x;
    const dnl_kernel_desc *desc;
    int lanes;
    uint32_t free; /* a bit for each vector register that is not in use */
    bool packing;  /* this row of tiles reads B's source, and packs it */
} dnl_generator;

/* One register tile: `rows` by `cols` elements, in `vectors` registers a row. */
typedef struct dnl_registers {
    int rows, cols, vectors;
    uint8_t reg[DNL_MAX_VECTORS]; /* row after row */
} dnl_registers;

static inline bool dnl_is_avx512(const dnl_generator *g)
{
    return g->lanes == 16;
}

/* How many of the lanes of a row's given vector hold columns. */
static inline int dnl_lanes_in(const dnl_generator *g, int cols, int vector)
{
    return (int)dnl_min(g->lanes, cols - vector * g->lanes);
}

/* A vector register that is not in use, until dnl_give has it back. */
static int dnl_take(dnl_generator *g)
{
    for (int reg = 0; reg < DNL_MAX_VECTORS; reg++) {
        if (g->free >> reg & 1) {
            g->free &= ~(1U << reg);
            return reg;
        }
    }
    dnl_x86_fail(g->x, "a kernel needs more vector registers than there are");
    return 0;
}

static inline void dnl_give(dnl_generator *g, int reg)
{
    g->free |= 1U << reg;
}

static void dnl_give_all(dnl_generator *g)
{
    g->free = dnl_is_avx512(g) ? 0xFFFFFFFF : 0xFFFF;
}

static int dnl_free_count(const dnl_generator *g)
{
    int count = 0;
    for (uint32_t bits = g->free; bits; bits &= bits - 1)
        count++;
    return count;
}

/* An instruction on the low 16 bytes clears the rest. */
static void dnl_emit_zero(dnl_generator *g, int reg)
{
    dnl_x86_vvm(g->x, DNL_VXORPS, reg, reg, dnl_sized(dnl_reg(reg), 16));
}

static int dnl_take_zero(dnl_generator *g)
{
    int reg = dnl_take(g);
    dnl_emit_zero(g, reg);
    return reg;
}

/* reg += index * stride */
static void dnl_emit_offset(dnl_generator *g, int reg, int index, int64_t stride)
{
    if (stride == 1 || stride == 2 || stride == 4 || stride == 8) {
        dnl_x86_rm(g->x, DNL_X_LEA, reg,
                   dnl_indexed(reg, index, stride == 8 ? 3 : (int)stride / 2, 0));
    } else if (stride != 0) {
        dnl_x86_rmi(g->x, DNL_X_IMUL_I, DNL_TEMP, dnl_reg(index), stride);
        dnl_x86_rm(g->x, DNL_X_ADD, reg, dnl_reg(DNL_TEMP));
    }
}

/* Points `reg` at the tile's corner in an operand with the given strides. */
static void dnl_emit_corner(dnl_generator *g, int reg, int slot, int64_t row, int64_t col)
{
    dnl_x86_rm(g->x, DNL_X_MOV, reg, dnl_moved(DNL_ARGUMENT(slot), 8 * (int64_t)slot));
    dnl_emit_offset(g, reg, DNL_ROW, g->desc->rows > 1 ? row : 0);
    dnl_emit_offset(g, reg, DNL_COL, g->desc->cols > g->lanes ? col : 0);
}

static dnl_rm dnl_emit_address(dnl_generator *g, int reg, int slot)
{
    dnl_emit_corner(g, reg, slot, g->desc->layout[slot].row, g->desc->layout[slot].col);
    return dnl_mem(reg, 0);
}

/* The address of one vector of a tile, given that of its corner. */
static inline dnl_rm dnl_within(const dnl_generator *g, dnl_rm corner, const dnl_layout *layout,
                                int row, int vector)
{
    return dnl_moved(corner, row * layout->row + vector * layout->col * g->lanes);
}

/* Jumps ahead unless `rows` more rows, from DNL_ROW on, come before the row `end`. */
static dnl_label dnl_emit_skip_unless_rows_fit(dnl_x86 *x, int rows, dnl_rm end)
{
    dnl_x86_rm(x, DNL_X_LEA, DNL_TEMP, dnl_mem(DNL_ROW, rows));
    dnl_x86_rm(x, DNL_X_CMP, DNL_TEMP, end);
    return dnl_x86_jump_ahead(x, DNL_IF_GREATER);
}

/* A loop that runs as many times as `counter` says, which may be none. */
typedef struct dnl_loop {
    int counter;
    dnl_label skip, top;
} dnl_loop;

static dnl_loop dnl_emit_loop(dnl_generator *g, int counter, dnl_rm count)
{
    dnl_loop loop = {counter, 0, 0};
    dnl_x86_rm(g->x, DNL_X_MOV, counter, count);
    dnl_x86_ri(g->x, DNL_X_CMP_I, counter, 0);
    loop.skip = loop.top = dnl_x86_jump_ahead(g->x, DNL_IF_ZERO);
    return loop;
}

/* A loop that runs `count` times, at least once. */
static dnl_loop dnl_emit_fixed_loop(dnl_generator *g, int counter, int64_t count)
{
    dnl_x86_ri(g->x, DNL_X_MOV_I, counter, count);
    dnl_loop loop = {counter, 0, dnl_x86_here(g->x)};
    return loop;
}

static void dnl_emit_loop_end(dnl_generator *g, dnl_loop loop)
{
    dnl_x86_ri(g->x, DNL_X_SUB_I, loop.counter, 1);
    dnl_x86_jump(g->x, DNL_IF_NOT_ZERO, loop.top);
    if (loop.skip)
        dnl_x86_land(g->x, loop.skip);
}

#endif

/* ================================================================================================
 * src/x86/access.h
 * ============================================================================================= */

/* Moves one vector between memory and 32-bit lanes: for any element size, any stride, and tails
 * that touch nothing past their last element. */
#ifndef DNL_X86_ACCESS_H
#define DNL_X86_ACCESS_H

/* `count` elements of `size` bytes, `stride` bytes apart. */
typedef struct dnl_span {
    dnl_rm at;
    int size, count;
    int64_t stride;
} dnl_span;

static inline dnl_span dnl_span_of(const dnl_generator *g, dnl_rm at, const dnl_layout *layout,
                                   int size, int count)
{
    /* One repeated element may fill the tail's lanes, unless they are to be stored as padding. */
    bool repeats = layout->col == 0 && !g->desc->layout[DNL_SLOT_DST].padded &&
                   layout != &g->desc->layout[DNL_SLOT_DST];
    dnl_span span = {at, size, layout->padded || repeats ? g->lanes : count, layout->col};
    return span;
}

/* Whether an instruction can take the span as its memory operand. */
static inline bool dnl_is_whole_vector(const dnl_generator *g, dnl_span span)
{
    return span.size == 4 && span.stride == 4 && span.count == g->lanes;
}

/* A tile has at most two kinds of tail, whose masks are set up before it starts. */
static int dnl_tail_mask(const dnl_generator *g, int count)
{
    return count == g->desc->cols % g->lanes ? DNL_MASK_COLS : DNL_MASK_K;
}

static void dnl_emit_mask(dnl_generator *g, int mask, uint64_t bits)
{
    if (bits && dnl_is_avx512(g))
        dnl_x86_vm(g->x, DNL_KMOVQ, mask, dnl_sized(dnl_x86_constant(g->x, &bits, 8), 16));
}

/* For what is left of `count` elements after whole vectors, with `group` of them to a lane. */
DNL_COLD static void dnl_emit_group_mask(dnl_generator *g, int mask, int64_t count, int group)
{
    dnl_emit_mask(g, mask, ((uint64_t)1 << count % ((int64_t)g->lanes * group)) - 1);
}

static void dnl_emit_tail_mask(dnl_generator *g, int mask, int64_t count)
{
    dnl_emit_group_mask(g, mask, count, 1);
}

/* The span as an AVX-512 operand, for lanes of `lane` bytes. It gets the narrowest vector that will
 * do, since even masked lanes pay for crossing a cache line. */
static dnl_rm dnl_narrowest(const dnl_generator *g, dnl_span span, int lane, bool zeroing)
{
    int bytes = span.count * lane, width = bytes <= 16 ? 16 : bytes <= 32 ? 32 : 64;
    int mask = bytes == width ? 0 : dnl_tail_mask(g, span.count);
    return dnl_sized(dnl_masked(span.at, mask, zeroing), width);
}

/* Whether the span is moved by one plain instruction of at most 16 bytes. */
static inline bool dnl_is_one_piece(dnl_span span)
{
    int bytes = span.count * span.size;
    return span.stride == span.size && bytes <= 16 && (bytes & (bytes - 1)) == 0;
}

/* The instruction that widens elements of a type to their lanes. */
static dnl_vector_op dnl_extension(dnl_type type)
{
    if (dnl_type_size(type) == 4)
        return DNL_VMOVUPS;
    if (dnl_type_size(type) == 2)
        return type == DNL_S16 ? DNL_VPMOVSXWD : DNL_VPMOVZXWD;
    return type == DNL_S8 ? DNL_VPMOVSXBD : DNL_VPMOVZXBD;
}

/* Moves the span's bytes `first` to `end`, within one 16-byte part of a vector, in as few pieces as
 * their stride allows. `reg` holds that part. */
DNL_COLD static void dnl_emit_pieces(dnl_generator *g, bool store, int reg, dnl_span span,
                                     int first, int end)
{
    static const dnl_vector_op inserts[] = {DNL_VPINSRB, DNL_VPINSRW, DNL_VPINSRD, DNL_VPINSRQ};
    static const dnl_vector_op extracts[] = {DNL_VPEXTRB_TO, DNL_VPEXTRW_TO, DNL_VPEXTRD_TO,
                                             DNL_VPEXTRQ_TO};
    for (int byte = first; byte < end;) {
        int room = span.stride == span.size ? end - byte : span.size;
        int log = (room >= 2) + (room >= 4) + (room >= 8) + (room >= 16);
        dnl_rm at = dnl_sized(dnl_moved(span.at, byte / span.size * span.stride), 16);
        if (log == 4)
            dnl_x86_vm(g->x, store ? DNL_VMOVUPS_TO : DNL_VMOVUPS, reg, at);
        else if (store)
            dnl_x86_mvi(g->x, extracts[log], at, reg, (byte - first) >> log);
        else
            dnl_x86_vvmi(g->x, inserts[log], reg, reg, at, (byte - first) >> log);
        byte += 1 << log;
    }
}

/* Gathers the span into the low bytes of `to`, and zeroes the rest. */
DNL_COLD static void dnl_emit_gather(dnl_generator *g, int to, dnl_span span)
{
    int bytes = span.count * span.size;
    for (int first = 0; first < bytes; first += 16) {
        int part = first ? dnl_take(g) : to;
        dnl_emit_zero(g, part);
        dnl_emit_pieces(g, false, part, span, first, (int)dnl_min(first + 16, bytes));
        if (first) {
            dnl_x86_vvmi(g->x, DNL_VINSERTF128, to, to, dnl_reg(part), first / 16);
            dnl_give(g, part);
        }
    }
}

DNL_COLD static void dnl_emit_scatter(dnl_generator *g, dnl_span span, int from)
{
    int bytes = span.count * span.size;
    for (int first = 0; first < bytes; first += 16) {
        int part = first ? dnl_take(g) : from;
        if (first)
            dnl_x86_mvi(g->x, DNL_VEXTRACTF128_TO, dnl_reg(part), from, first / 16);
        dnl_emit_pieces(g, true, part, span, first, (int)dnl_min(first + 16, bytes));
        if (first)
            dnl_give(g, part);
    }
}

enum { DNL_WIDEST_COMB = 24 }; /* bytes between teeth */

/* Words that are only a few apart take that many masked moves, each like a comb whose teeth are one
 * lane further on. A permutation relates their lanes to the elements. With a stride of three words:
 *
 *     move 0     0 . . 1 . . 2 . . 3 . . 4 . . 5
 *     move 1     . 6 . . 7 . . 8 . . 9 . . A . .
 *     move 2     . . B . . C . . D . . E . . F .
 */
static inline bool dnl_suits_combs(const dnl_generator *g, dnl_span span)
{
    return dnl_is_avx512(g) && span.size == 4 && span.stride % 4 == 0 && span.stride > 4 &&
           span.stride <= DNL_WIDEST_COMB && span.count > 4;
}

DNL_COLD static void dnl_emit_combs(dnl_generator *g, bool store, int reg, dnl_span span)
{
    int combs = (int)span.stride / 4, order = dnl_take(g);
    uint32_t lanes[2][16]; /* each element's lane, and each lane's element */
    for (int comb = 0, element = 0; comb < combs; comb++) {
        for (int lane = comb; lane < g->lanes; lane += combs, element++) {
            lanes[0][element] = (uint32_t)lane;
            lanes[1][lane] = (uint32_t)element;
        }
    }
    dnl_x86_vm(g->x, DNL_VMOVUPS, order, dnl_x86_constant(g->x, lanes[store], sizeof lanes[0]));
    if (store)
        dnl_x86_vvv(g->x, DNL_VPERMPS, order, order, reg);

    for (int comb = 0; comb < combs && (int)lanes[1][comb] < span.count; comb++) {
        uint32_t teeth = 0;
        for (int lane = comb; lane < g->lanes; lane += combs)
            teeth |= (uint32_t)((int)lanes[1][lane] < span.count) << lane;
        dnl_emit_mask(g, DNL_MASK_COMB, teeth);
        dnl_rm at = dnl_moved(span.at, lanes[1][comb] * span.stride - 4 * (int64_t)comb);
        dnl_x86_vm(g->x, store ? DNL_VMOVUPS_TO : DNL_VMOVUPS, store ? order : reg,
                   dnl_masked(at, DNL_MASK_COMB, !store && comb == 0));
    }
    if (!store)
        dnl_x86_vvv(g->x, DNL_VPERMPS, reg, order, reg);
    dnl_give(g, order);
}

/* Loads less than a vector into the low bytes of `to`, and zeroes the rest. */
DNL_COLD static void dnl_emit_load_bytes(dnl_generator *g, int to, dnl_span span)
{
    static const dnl_vector_op moves[] = {DNL_VMOVDQU8, DNL_VMOVDQU16, DNL_VMOVUPS};
    dnl_x86 *x = g->x;
    bool adjacent = span.stride == span.size;
    if (adjacent && dnl_is_avx512(g)) {
        dnl_x86_vm(x, moves[span.size / 2], to, dnl_narrowest(g, span, span.size, true));
    } else if (adjacent && span.size == 4 && !dnl_is_one_piece(span)) {
        uint32_t mask[8] = {0};
        memset(mask, 0xFF, 4 * (size_t)span.count);
        dnl_x86_vm(x, DNL_VMOVUPS, to, dnl_x86_constant(x, mask, sizeof mask));
        dnl_x86_vvm(x, DNL_VMASKMOVPS, to, to, span.at);
    } else if (dnl_suits_combs(g, span)) {
        dnl_emit_combs(g, false, to, span);
    } else {
        dnl_emit_gather(g, to, span);
    }
}

/* Loads a span, and widens it with `extend`. Lanes past its end are zero. */
DNL_COLD static void dnl_emit_load(dnl_generator *g, int to, dnl_span span, dnl_vector_op extend)
{
    static const dnl_vector_op repeats[] = {DNL_VPBROADCASTB, DNL_VPBROADCASTW, DNL_VBROADCASTSS};
    dnl_x86 *x = g->x;
    if (span.stride == span.size && span.count == g->lanes) {
        dnl_x86_vm(x, extend, to, span.at);
        return;
    }
    if (span.stride == 0 && span.count == g->lanes)
        dnl_x86_vm(x, repeats[span.size / 2], to, span.at);
    else
        dnl_emit_load_bytes(g, to, span);
    if (span.size < 4)
        dnl_x86_vm(x, extend, to, dnl_reg(to));
}

/* Keeps the low one or two bytes of each lane, side by side. */
DNL_COLD static void dnl_emit_truncate(dnl_generator *g, int to, int from, int size)
{
    if (dnl_is_avx512(g)) {
        dnl_x86_mv(g->x, size == 2 ? DNL_VPMOVDW_TO : DNL_VPMOVDB_TO, dnl_reg(to), from);
        return;
    }
    /* AVX2 shuffles bytes only within each half: words go to the low quarters, which then meet. */
    uint8_t order[32];
    for (int i = 0; i < 32; i++)
        order[i] = (uint8_t)(i % 8 / 2 * 4 + i % 2);
    dnl_x86_vvm(g->x, DNL_VPSHUFB, to, from, dnl_x86_constant(g->x, order, sizeof order));
    dnl_x86_vmi(g->x, DNL_VPERMQ, to, dnl_reg(to), 0x08);
    if (size == 1) {
        for (int i = 0; i < 32; i++)
            order[i] = (uint8_t)(i % 8 * 2);
        dnl_x86_vvm(g->x, DNL_VPSHUFB, to, to, dnl_x86_constant(g->x, order, sizeof order));
    }
}

/* AVX2's masked store is left unused: on AMD's cores it is slower than the pieces. */
DNL_COLD static void dnl_emit_store(dnl_generator *g, dnl_span span, int from)
{
    static const dnl_vector_op stores[] = {DNL_VPMOVDB_TO, DNL_VPMOVDW_TO, DNL_VMOVUPS_TO};
    bool masks =
        span.stride == span.size && dnl_is_avx512(g) && !(span.size == 4 && dnl_is_one_piece(span));
    if (dnl_is_whole_vector(g, span) || masks) {
        dnl_x86_mv(g->x, stores[span.size / 2], dnl_narrowest(g, span, 4, false), from);
    } else if (dnl_suits_combs(g, span)) {
        dnl_emit_combs(g, true, from, span);
    } else if (span.size == 4) {
        dnl_emit_scatter(g, span, from);
    } else {
        int narrow = dnl_take(g);
        dnl_emit_truncate(g, narrow, from, span.size);
        dnl_emit_scatter(g, span, narrow);
        dnl_give(g, narrow);
    }
}

/* The conversion flushes subnormals. With a 1 in its exponent, a subnormal is a normal number that
 * rounds at the same bit, and the 1 can be taken out again afterwards. */
static void dnl_emit_exact_rounding(dnl_generator *g, int to, int from)
{
    const uint32_t exponent = DNL_F32_INFINITY, one = 1 << 23;
    uint16_t ones[16];
    for (int i = 0; i < DNL_COUNT(ones); i++)
        ones[i] = 1 << 7;
    dnl_x86 *x = g->x;
    dnl_x86_vvm(x, DNL_VPTESTNMD, DNL_MASK_SELECT, from,
                dnl_broadcast(dnl_x86_constant(x, &exponent, 4)));
    dnl_x86_vm(x, DNL_VMOVUPS, to, dnl_reg(from));
    dnl_x86_vvm(x, DNL_VPADDD, to, to,
                dnl_masked(dnl_broadcast(dnl_x86_constant(x, &one, 4)), DNL_MASK_SELECT, false));
    dnl_x86_vvv(x, DNL_VCVTNE2PS2BF16, to, to, to);
    dnl_rm words = dnl_sized(dnl_x86_constant(x, ones, sizeof ones), sizeof ones);
    dnl_x86_vvm(x, DNL_VPSUBW, to, to, dnl_masked(words, DNL_MASK_SELECT, false));
}

/* Stores floats as DNL_ROUNDED_BF16. */
DNL_COLD static void dnl_emit_rounding_store(dnl_generator *g, dnl_span span, int from)
{
    int narrow = dnl_take(g);
    if (g->desc->method == DNL_METHOD_MAP || g->desc->method == DNL_METHOD_TRANSPOSE)
        dnl_emit_exact_rounding(g, narrow, from);
    else
        dnl_x86_vvv(g->x, DNL_VCVTNE2PS2BF16, narrow, from, from);
    if (span.stride == span.size)
        dnl_x86_mv(g->x, DNL_VMOVDQU16_TO, dnl_narrowest(g, span, span.size, false), narrow);
    else
        dnl_emit_scatter(g, span, narrow);
    dnl_give(g, narrow);
}

#endif

/* ================================================================================================
 * src/x86/lanes.h
 * ============================================================================================= */

/* Lowers a lane program to AVX2 or AVX-512.
 *
 * It runs on a few vectors at once, step by step, so that their dependency chains overlap. A value
 * holds a register from its step to its last use. Constants, and loads that the very next step
 * consumes, stay in memory, where an instruction can read one of them. Loads are scarcer than
 * arithmetic though, so what all the vectors share is fetched once, if there is a register to
 * spare. */
#ifndef DNL_X86_LANES_H
#define DNL_X86_LANES_H

enum {
    DNL_MAX_SPOTS = 8, /* two ports with a latency of four cycles */
    /* What one step may need besides the values: operands fetched from memory, a blend's mask, or
     * the parts of a narrow store. */
    DNL_STEP_REGISTERS = 2
};

/* One vector of a tile. */
typedef struct dnl_spot {
    int row, vector, count;
    int reg; /* its input before the program runs, and its last value afterwards */
} dnl_spot;

typedef struct dnl_lowering {
    dnl_generator *g;
    const dnl_program *program;
    int live;         /* the most values that hold a register at once */
    int instructions; /* for one vector, roughly */
    int at_once;      /* the most vectors to run it on together */
    bool has_input;
    int16_t last_use[DNL_MAX_STEPS];
    uint8_t reg[DNL_MAX_STEPS][DNL_MAX_SPOTS];

    /* The step being lowered. */
    int step, spot;
    const dnl_spot *spots;
    int spare;              /* registers that no value needs */
    uint32_t shared_inputs; /* a bit for each of the step's inputs that is fetched once */
    uint32_t spent;         /* registers that are free once its instruction has read them */
} dnl_lowering;

/* Whether a value is fetched only by the step that uses it. */
DNL_ALWAYS_INLINE bool dnl_is_lazy(const dnl_lowering *l, dnl_value v)
{
    int op = l->program->steps[v].op;
    return op == DNL_LANE_CONSTANT || (op == DNL_LANE_LOAD && l->last_use[v] == v + 1);
}

static inline bool dnl_is_shared(const dnl_lowering *l, dnl_value v)
{
    const int16_t *in = l->program->steps[l->step].in;
    for (int i = 0; l->shared_inputs >> i; i++)
        if (l->shared_inputs >> i & 1 && in[i] == v)
            return true;
    return false;
}

static inline bool dnl_stays_in_memory(const dnl_lowering *l, dnl_value v)
{
    return dnl_is_lazy(l, v) && !dnl_is_shared(l, v);
}

DNL_COLD static void dnl_prepare_lowering(dnl_lowering *l, dnl_generator *g,
                                          const dnl_program *program)
{
    l->g = g;
    l->program = program;
    l->live = 1;
    l->instructions = 0;
    l->at_once = DNL_MAX_SPOTS;
    l->has_input = false;
    dnl_program_last_uses(program, l->last_use);

    uint8_t dying[DNL_MAX_STEPS]; /* the values whose last use is each step */
    memset(dying, 0, (size_t)program->count);
    for (int i = 0; i < program->count; i++)
        l->has_input |= program->steps[i].op == DNL_LANE_INPUT;
    int live = l->has_input; /* the input has its register from the start */
    for (int i = 0; i < program->count; i++) {
        int op = program->steps[i].op;
        if (dnl_is_lazy(l, i))
            continue;
        live -= dying[i];
        l->instructions += op != DNL_LANE_INPUT;
        if (op == DNL_LANE_STORE)
            continue;
        live += op != DNL_LANE_INPUT;
        dying[l->last_use[i]]++;
        l->live = (int)dnl_max(l->live, live);
    }
}

/* ---- Operands -------------------------------------------------------------------------------- */

static dnl_span dnl_step_span(const dnl_lowering *l, const dnl_step *step)
{
    const dnl_layout *layout = &l->g->desc->layout[step->slot];
    const dnl_spot *spot = &l->spots[l->spot];
    dnl_rm corner = dnl_mem(step->op == DNL_LANE_LOAD ? DNL_LOADS : DNL_STORES, step->imm);
    return dnl_span_of(l->g, dnl_within(l->g, corner, layout, spot->row, spot->vector), layout,
                       dnl_type_size((dnl_type)step->type), spot->count);
}

/* Loads a constant or an element into a new register. */
static int dnl_fetch(dnl_lowering *l, dnl_value v)
{
    const dnl_step *step = &l->program->steps[v];
    uint32_t bits = (uint32_t)step->imm;
    int reg = dnl_take(l->g);
    if (step->op == DNL_LANE_LOAD)
        dnl_emit_load(l->g, reg, dnl_step_span(l, step), dnl_extension((dnl_type)step->type));
    else if (bits == 0)
        dnl_emit_zero(l->g, reg);
    else
        dnl_x86_vm(l->g->x, DNL_VBROADCASTSS, reg, dnl_x86_constant(l->g->x, &bits, 4));
    return reg;
}

static inline bool dnl_dies_here(const dnl_lowering *l, dnl_value v)
{
    return !dnl_is_lazy(l, v) && l->last_use[v] == l->step;
}

static int dnl_in_register(dnl_lowering *l, dnl_value v)
{
    bool fetched = dnl_stays_in_memory(l, v);
    int reg = fetched ? dnl_fetch(l, v) : l->reg[v][l->spot];
    if (fetched || dnl_dies_here(l, v))
        l->spent |= 1U << reg;
    return reg;
}

/* A value as an r/m operand: in memory if an instruction can read it there. */
DNL_COLD static dnl_rm dnl_anywhere(dnl_lowering *l, dnl_value v)
{
    const dnl_step *step = &l->program->steps[v];
    dnl_generator *g = l->g;
    if (!dnl_stays_in_memory(l, v))
        return dnl_reg(dnl_in_register(l, v));
    if (step->op == DNL_LANE_CONSTANT) {
        uint32_t bits = (uint32_t)step->imm;
        uint32_t vector[8] = {bits, bits, bits, bits, bits, bits, bits, bits};
        return dnl_is_avx512(g) ? dnl_broadcast(dnl_x86_constant(g->x, &bits, 4))
                                : dnl_x86_constant(g->x, vector, sizeof vector);
    }
    dnl_span span = dnl_step_span(l, step);
    if (dnl_is_whole_vector(g, span))
        return span.at;
    if (span.size == 4 && span.stride == 0 && span.count == 16) /* only AVX-512 has so many */
        return dnl_broadcast(span.at);
    return dnl_reg(dnl_in_register(l, v));
}

static void dnl_free_spent(dnl_lowering *l)
{
    l->g->free |= l->spent;
    l->spent = 0;
}

/* A register for the result, which may be one of the operands'. */
static int dnl_result(dnl_lowering *l)
{
    dnl_free_spent(l);
    return dnl_take(l->g);
}

/* ---- Steps ----------------------------------------------------------------------------------- */

/* An FMA overwrites one of its operands. The digits in its name give their order in a * b + c, and
 * the table has the forms 132, 213 and 231 one after the other. */
DNL_COLD static int dnl_lower_fma(dnl_lowering *l, const dnl_step *step)
{
    int form = step->op == DNL_LANE_FMA ? DNL_VFMADD132PS : DNL_VFNMADD132PS;
    dnl_value a = step->in[0], b = step->in[1], c = step->in[2];
    if (dnl_stays_in_memory(l, a) || (dnl_dies_here(l, b) && !dnl_dies_here(l, a))) {
        a = step->in[1];
        b = step->in[0];
    }

    int to;
    dnl_value second = a, third = b;
    if (dnl_dies_here(l, a) && !dnl_dies_here(l, c)) {
        bool c_last = !dnl_stays_in_memory(l, b);
        to = dnl_in_register(l, a);
        second = c_last ? b : c;
        third = c_last ? c : b;
        form += c_last;
    } else if (dnl_dies_here(l, c) || dnl_stays_in_memory(l, c)) {
        to = dnl_in_register(l, c);
        form += 2;
    } else {
        to = dnl_take(l->g);
        dnl_x86_vm(l->g->x, DNL_VMOVUPS, to, dnl_reg(dnl_in_register(l, c)));
        form += 2;
    }
    int reg = dnl_in_register(l, second);
    dnl_x86_vvm(l->g->x, (dnl_vector_op)form, to, reg, dnl_anywhere(l, third));
    l->spent &= ~(1U << to);
    return to;
}

DNL_COLD static int dnl_lower_select(dnl_lowering *l, const dnl_step *step)
{
    static const uint8_t predicates[] = {0x00, 0x04, 0x11, 0x12}; /* by dnl_comparison, all quiet */
    dnl_generator *g = l->g;
    int a = dnl_in_register(l, step->in[0]);
    dnl_rm b = dnl_anywhere(l, step->in[1]);
    for (int i = 2; i < 4; i++) /* a compared value may also be a chosen one */
        if (!dnl_stays_in_memory(l, step->in[i]))
            l->spent &= ~(1U << l->reg[step->in[i]][l->spot]);
    dnl_free_spent(l);
    int mask = dnl_is_avx512(g) ? (int)DNL_MASK_SELECT : dnl_take(g);
    dnl_x86_vvmi(g->x, DNL_VCMPPS, mask, a, b, predicates[step->imm]);

    int otherwise = dnl_in_register(l, step->in[3]);
    dnl_rm then = dnl_anywhere(l, step->in[2]);
    if (!dnl_is_avx512(g))
        l->spent |= 1U << mask;
    int to = dnl_result(l);
    if (dnl_is_avx512(g))
        dnl_x86_vvm(g->x, DNL_VBLENDMPS, to, otherwise, dnl_masked(then, mask, false));
    else
        dnl_x86_vvmi(g->x, DNL_VBLENDVPS, to, otherwise, then, mask << 4);
    return to;
}

DNL_COLD static int dnl_lower_from_f16(dnl_lowering *l, dnl_value v)
{
    const dnl_step *source = &l->program->steps[v];
    if (dnl_stays_in_memory(l, v) && source->type == DNL_F16) {
        int to = dnl_take(l->g);
        dnl_emit_load(l->g, to, dnl_step_span(l, source), DNL_VCVTPH2PS);
        return to;
    }
    int from = dnl_in_register(l, v), to = dnl_result(l);
    dnl_emit_truncate(l->g, to, from, 2);
    dnl_x86_vm(l->g->x, DNL_VCVTPH2PS, to, dnl_reg(to));
    return to;
}

enum { DNL_NEAREST_EVEN = 0, DNL_QUIETLY = 8 }; /* in the immediate of an instruction that rounds */

static int dnl_lower_to_f16(dnl_lowering *l, dnl_value v)
{
    int from = dnl_in_register(l, v), to = dnl_result(l);
    dnl_x86_mvi(l->g->x, DNL_VCVTPS2PH_TO, dnl_reg(to), from, DNL_NEAREST_EVEN);
    dnl_x86_vm(l->g->x, DNL_VPMOVZXWD, to, dnl_reg(to));
    return to;
}

static int dnl_lower_store(dnl_lowering *l, const dnl_step *step)
{
    int from = dnl_in_register(l, step->in[0]);
    if (step->type == DNL_ROUNDED_BF16)
        dnl_emit_rounding_store(l->g, dnl_step_span(l, step), from);
    else
        dnl_emit_store(l->g, dnl_step_span(l, step), from);
    return from;
}

DNL_COLD static int dnl_lower_unary(dnl_lowering *l, const dnl_step *step, dnl_vector_op op,
                                    int immediate)
{
    int from = dnl_in_register(l, step->in[0]), to = dnl_result(l);
    dnl_x86_vmi(l->g->x, op, to, dnl_reg(from), immediate);
    return to;
}

static int dnl_lower_binary(dnl_lowering *l, const dnl_step *step, dnl_vector_op op, bool commutes)
{
    bool swap = commutes && dnl_stays_in_memory(l, step->in[0]);
    int a = dnl_in_register(l, step->in[swap]);
    dnl_rm b = dnl_anywhere(l, step->in[!swap]);
    int to = dnl_result(l);
    dnl_x86_vvm(l->g->x, op, to, a, b);
    return to;
}

/* Returns the register of the step's value. */
DNL_COLD static int dnl_lower_step(dnl_lowering *l, const dnl_step *step)
{
    switch ((dnl_lane_op)step->op) {
    case DNL_LANE_INPUT: return l->spots[l->spot].reg;
    case DNL_LANE_CONSTANT:
    case DNL_LANE_LOAD: return dnl_fetch(l, l->step);
    case DNL_LANE_STORE: return dnl_lower_store(l, step);
    case DNL_LANE_ADD: return dnl_lower_binary(l, step, DNL_VADDPS, true);
    case DNL_LANE_SUB: return dnl_lower_binary(l, step, DNL_VSUBPS, false);
    case DNL_LANE_MUL: return dnl_lower_binary(l, step, DNL_VMULPS, true);
    case DNL_LANE_DIV: return dnl_lower_binary(l, step, DNL_VDIVPS, false);
    case DNL_LANE_MIN: return dnl_lower_binary(l, step, DNL_VMINPS, false);
    case DNL_LANE_MAX: return dnl_lower_binary(l, step, DNL_VMAXPS, false);
    case DNL_LANE_FMA:
    case DNL_LANE_FNMA: return dnl_lower_fma(l, step);
    case DNL_LANE_SQRT: return dnl_lower_unary(l, step, DNL_VSQRTPS, DNL_NO_IMMEDIATE);
    case DNL_LANE_ROUND:
        return dnl_lower_unary(l, step, DNL_VROUNDPS, DNL_NEAREST_EVEN | DNL_QUIETLY);
    case DNL_LANE_SELECT: return dnl_lower_select(l, step);
    case DNL_LANE_AND: return dnl_lower_binary(l, step, DNL_VANDPS, true);
    case DNL_LANE_OR: return dnl_lower_binary(l, step, DNL_VORPS, true);
    case DNL_LANE_XOR: return dnl_lower_binary(l, step, DNL_VXORPS, true);
    case DNL_LANE_IADD: return dnl_lower_binary(l, step, DNL_VPADDD, true);
    case DNL_LANE_ISUB: return dnl_lower_binary(l, step, DNL_VPSUBD, false);
    case DNL_LANE_IMUL: return dnl_lower_binary(l, step, DNL_VPMULLD, true);
    case DNL_LANE_IMIN: return dnl_lower_binary(l, step, DNL_VPMINSD, true);
    case DNL_LANE_IMAX: return dnl_lower_binary(l, step, DNL_VPMAXSD, true);
    case DNL_LANE_SHL: return dnl_lower_unary(l, step, DNL_VPSLLD, (int)step->imm);
    case DNL_LANE_SHR: return dnl_lower_unary(l, step, DNL_VPSRLD, (int)step->imm);
    case DNL_LANE_SAR: return dnl_lower_unary(l, step, DNL_VPSRAD, (int)step->imm);
    case DNL_LANE_TO_INT: return dnl_lower_unary(l, step, DNL_VCVTTPS2DQ, DNL_NO_IMMEDIATE);
    case DNL_LANE_TO_FLOAT: return dnl_lower_unary(l, step, DNL_VCVTDQ2PS, DNL_NO_IMMEDIATE);
    case DNL_LANE_FROM_F16: return dnl_lower_from_f16(l, step->in[0]);
    case DNL_LANE_TO_F16: return dnl_lower_to_f16(l, step->in[0]);
    }
    return 0;
}

/* Whether a lazy value is the same in every spot. */
static bool dnl_is_uniform(const dnl_lowering *l, dnl_value v, int count)
{
    const dnl_step *step = &l->program->steps[v];
    const dnl_layout *layout = &l->g->desc->layout[step->slot];
    for (int i = 0; step->op == DNL_LANE_LOAD && i < count; i++)
        if ((layout->row && l->spots[i].row != l->spots[0].row) ||
            l->spots[i].count > l->spots[0].count ||
            (layout->col && l->spots[i].vector != l->spots[0].vector))
            return false;
    return true;
}

static void dnl_lower_step_everywhere(dnl_lowering *l, const dnl_step *step, int count)
{
    uint32_t fetched = 0;
    l->spot = 0;
    for (int i = 0, spare = l->spare; i < 4 && step->in[i] != DNL_NO_VALUE && count > 1; i++) {
        dnl_value v = step->in[i];
        if (spare > 0 && dnl_stays_in_memory(l, v) && dnl_is_uniform(l, v, count)) {
            memset(l->reg[v], dnl_fetch(l, v), DNL_MAX_SPOTS);
            fetched |= 1U << l->reg[v][0];
            l->shared_inputs |= 1U << i;
            spare--;
        }
    }
    for (; l->spot < count; l->spot++) {
        l->reg[l->step][l->spot] = (uint8_t)dnl_lower_step(l, step);
        dnl_free_spent(l);
    }
    l->g->free |= fetched;
    l->shared_inputs = 0;
}

/* Runs the program on up to DNL_MAX_SPOTS vectors. `aimed` says which slots DNL_LOADS and
 * DNL_STORES point into, or -1. */
DNL_COLD static void dnl_lower_program(dnl_lowering *l, dnl_spot *spots, int count, int aimed[2])
{
    l->spare = dnl_free_count(l->g) - DNL_STEP_REGISTERS - count * (l->live - l->has_input);
    l->shared_inputs = 0;
    l->spots = spots;
    l->spent = 0;
    for (l->step = 0; l->step < l->program->count; l->step++) {
        const dnl_step *step = &l->program->steps[l->step];
        bool store = step->op == DNL_LANE_STORE;
        if ((store || step->op == DNL_LANE_LOAD) && aimed[store] != step->slot) {
            dnl_emit_address(l->g, store ? DNL_STORES : DNL_LOADS, step->slot);
            aimed[store] = step->slot;
        }
        if (!dnl_is_lazy(l, l->step))
            dnl_lower_step_everywhere(l, step, count);
    }
    for (int i = 0; i < count; i++)
        spots[i].reg = l->reg[l->program->count - 1][i];
}

#endif

/* ================================================================================================
 * src/x86/epilogue.h
 * ============================================================================================= */

/* Runs a kernel's lane program on a tile: in the tile's own registers if it is short and fits, and
 * otherwise in a loop over a copy of the tile on the stack. */
#ifndef DNL_X86_EPILOGUE_H
#define DNL_X86_EPILOGUE_H

/* Longer than this, an unrolled epilogue costs more in creation time and instruction cache than the
 * trip through the stack does. */
enum { DNL_LONGEST_UNROLLED_EPILOGUE = 200 };

/* Runs the program on a tile's first `rows` rows, as many vectors at a time as there are registers
 * for. Their inputs are at `copy`, or in the tile's registers if that is null. */
DNL_COLD static void dnl_emit_program_rows(dnl_lowering *l, const dnl_registers *tile, int rows,
                                           const dnl_rm *copy)
{
    dnl_generator *g = l->g;
    int aimed[2] = {-1, -1}, total = rows * tile->vectors;
    int each = l->live - (l->has_input && !copy); /* the registers to find for each vector */

    DNL_MARK(g->x, "epilogue: the lane program, on %d x %d vectors", rows, tile->vectors);
    for (int first = 0; first < total;) {
        int room = each ? (dnl_free_count(g) - DNL_STEP_REGISTERS - 1) / each : total;
        int passes = (int)dnl_div_up(total - first, dnl_max(1, dnl_min(room, l->at_once)));
        int count = (int)dnl_div_up(total - first, passes);
        dnl_spot spots[DNL_MAX_SPOTS];
        for (int i = 0; i < count; i++) {
            int index = first + i, vector = index % tile->vectors;
            dnl_spot spot = {index / tile->vectors, vector, dnl_lanes_in(g, tile->cols, vector),
                             copy ? dnl_take(g) : tile->reg[index]};
            if (copy)
                dnl_x86_vm(g->x, DNL_VMOVUPS, spot.reg,
                           dnl_moved(*copy, (int64_t)index * g->x->width));
            spots[i] = spot;
        }
        dnl_lower_program(l, spots, count, aimed);
        first += count;
    }
}

/* Frees the tile's registers. */
static void dnl_emit_tile_copy(dnl_generator *g, const dnl_registers *tile, dnl_rm copy)
{
    for (int i = 0; i < tile->rows * tile->vectors; i++) {
        dnl_x86_mv(g->x, DNL_VMOVUPS_TO, dnl_moved(copy, (int64_t)i * g->x->width), tile->reg[i]);
        dnl_give(g, tile->reg[i]);
    }
}

DNL_COLD static void dnl_emit_program_loop(dnl_lowering *l, const dnl_registers *tile)
{
    dnl_generator *g = l->g;
    dnl_x86 *x = g->x;
    DNL_MARK(x, "copy the tile to the stack, for the epilogue to loop over");
    dnl_rm copy = dnl_local(DNL_FRAME_TILE);
    dnl_emit_tile_copy(g, tile, copy);

    /* Narrow tiles go several rows at a time, to have enough vectors in flight. */
    int rows = (int)dnl_min(tile->rows, dnl_max(1, DNL_MAX_SPOTS / tile->vectors));
    int passes = tile->rows / rows;
    dnl_x86_rm(x, DNL_X_LEA, DNL_A, copy);
    copy = dnl_mem(DNL_A, 0);
    dnl_loop loop = dnl_emit_fixed_loop(g, DNL_COUNTER, passes);
    dnl_emit_program_rows(l, tile, rows, &copy);
    dnl_x86_ri(x, DNL_X_ADD_I, DNL_A, (int64_t)rows * tile->vectors * x->width);
    dnl_x86_ri(x, DNL_X_ADD_I, DNL_ROW, rows);
    dnl_emit_loop_end(g, loop);
    dnl_emit_program_rows(l, tile, tile->rows % rows, &copy);
    dnl_x86_ri(x, DNL_X_SUB_I, DNL_ROW, (int64_t)passes * rows);
}

static void dnl_emit_epilogue(dnl_lowering *l, const dnl_registers *tile)
{
    int vectors = tile->rows * tile->vectors;
    bool fits = dnl_free_count(l->g) >= l->live - 1 + DNL_STEP_REGISTERS;
    bool brief = l->instructions * vectors <= DNL_LONGEST_UNROLLED_EPILOGUE || tile->rows == 1 ||
                 vectors <= DNL_MAX_SPOTS;
    if (!l->has_input || (fits && brief))
        dnl_emit_program_rows(l, tile, tile->rows, NULL);
    else
        dnl_emit_program_loop(l, tile);
}

#endif

/* ================================================================================================
 * src/x86/prefetch.h
 * ============================================================================================= */

/* Prefetching, spread thinly through the k loop so that it never waits for a fill buffer.
 *
 * The caller lists the regions that its next calls will read. A cursor walks them a few lines each
 * time round the loop, whatever tile that is in, and pulls them into L2. */
#ifndef DNL_X86_PREFETCH_H
#define DNL_X86_PREFETCH_H

#define DNL_REGION(field) dnl_mem(DNL_TEMP, offsetof(dnl_region, field))

/* Aims the cursor at the region in DNL_TEMP. At the end of the list, DNL_AHEAD_END becomes 0. */
DNL_COLD static void dnl_emit_enter_region(dnl_generator *g)
{
    dnl_x86 *x = g->x;
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(DNL_FRAME_REGION), DNL_TEMP);
    dnl_x86_rm(x, DNL_X_MOV, DNL_AHEAD, DNL_REGION(rows));
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(DNL_FRAME_ROWS_AHEAD), DNL_AHEAD);
    dnl_x86_ri(x, DNL_X_MOV_I, DNL_AHEAD_END, 0);
    dnl_x86_ri(x, DNL_X_CMP_I, DNL_AHEAD, 0);
    dnl_label last = dnl_x86_jump_ahead(x, DNL_IF_ZERO);
    dnl_x86_rm(x, DNL_X_MOV, DNL_AHEAD, DNL_REGION(start));
    dnl_x86_rm(x, DNL_X_MOV, DNL_AHEAD_END, DNL_REGION(row_bytes));
    dnl_x86_rm(x, DNL_X_ADD, DNL_AHEAD_END, dnl_reg(DNL_AHEAD));
    dnl_x86_ri(x, DNL_X_AND_I, DNL_AHEAD, -DNL_CACHE_LINE);
    dnl_x86_land(x, last);
}

static void dnl_emit_prefetch_start(dnl_generator *g)
{
    dnl_x86_rm(g->x, DNL_X_MOV, DNL_TEMP, DNL_ARGUMENT(ahead));
    dnl_emit_enter_region(g);
}

/* Fetches the cursor's next `bytes`, in whole lines. */
DNL_COLD static void dnl_emit_prefetch(dnl_generator *g, double bytes)
{
    enum { MOST_LINES = 8 }; /* more would only wait for fill buffers */
    dnl_x86 *x = g->x;
    int lines =
        bytes < MOST_LINES * DNL_CACHE_LINE ? (int)bytes / DNL_CACHE_LINE + 1 : (int)MOST_LINES;
    DNL_MARK(x, "prefetch for later calls");
    dnl_x86_ri(x, DNL_X_CMP_I, DNL_AHEAD_END, 0);
    dnl_label done = dnl_x86_jump_ahead(x, DNL_IF_ZERO);
    int streams = g->desc->prefetch_streams ? g->desc->prefetch_streams : 1;
    lines = (int)dnl_div_up(lines, streams);
    for (int i = 0; i < lines * streams; i++)
        dnl_x86_m(x, DNL_X_PREFETCHT1,
                  dnl_mem(DNL_AHEAD, (int64_t)(i % lines) * DNL_CACHE_LINE +
                                         i / lines * g->desc->prefetch_gap));
    dnl_x86_ri(x, DNL_X_ADD_I, DNL_AHEAD, (int64_t)lines * DNL_CACHE_LINE);
    dnl_x86_rm(x, DNL_X_CMP, DNL_AHEAD, dnl_reg(DNL_AHEAD_END));
    dnl_label same_row = dnl_x86_jump_ahead(x, DNL_IF_BELOW);

    dnl_x86_rm(x, DNL_X_MOV, DNL_TEMP, dnl_local(DNL_FRAME_REGION));
    dnl_x86_rm(x, DNL_X_ADD, DNL_AHEAD_END, DNL_REGION(stride));
    dnl_x86_rm(x, DNL_X_MOV, DNL_AHEAD, dnl_reg(DNL_AHEAD_END));
    dnl_x86_rm(x, DNL_X_SUB, DNL_AHEAD, DNL_REGION(row_bytes));
    dnl_x86_ri(x, DNL_X_AND_I, DNL_AHEAD, -DNL_CACHE_LINE);
    dnl_x86_mi(x, DNL_X_SUB_I, dnl_local(DNL_FRAME_ROWS_AHEAD), 1);
    dnl_label same_region = dnl_x86_jump_ahead(x, DNL_IF_NOT_ZERO);

    dnl_x86_ri(x, DNL_X_ADD_I, DNL_TEMP, sizeof(dnl_region));
    dnl_emit_enter_region(g);
    dnl_x86_land(x, done);
    dnl_x86_land(x, same_row);
    dnl_x86_land(x, same_region);
}

/* Asks for a tile's lines in one operand, if its columns are adjacent. */
static void dnl_emit_prefetch_tile(dnl_generator *g, int slot, const dnl_registers *tile)
{
    const dnl_layout *layout = &g->desc->layout[slot];
    if (layout->col < 1 || layout->col > 4)
        return;
    DNL_MARK(g->x, "prefetch for the epilogue");
    dnl_rm corner = dnl_emit_address(g, DNL_LOADS, slot);
    for (int row = 0; row < tile->rows; row++)
        for (int64_t byte = 0; byte < tile->cols * layout->col; byte += DNL_CACHE_LINE)
            dnl_x86_m(g->x, DNL_X_PREFETCHT1, dnl_moved(corner, row * layout->row + byte));
}

/* Asks for what a tile's epilogue will write, and for the partial sums that it will read. */
static void dnl_emit_prefetch_output(dnl_generator *g, const dnl_registers *tile)
{
    const dnl_program *program = g->desc->program;
    int output = program->steps[program->count - 1].slot;
    dnl_emit_prefetch_tile(g, output, tile);
    if (g->desc->resumes && output != DNL_SLOT_PARTIAL)
        dnl_emit_prefetch_tile(g, DNL_SLOT_PARTIAL, tile);
}

#endif

/* ================================================================================================
 * src/x86/multiply.h
 * ============================================================================================= */

/* What the two vector products share: the multiply step for each format, loading B, and the loop
 * along k. */
#ifndef DNL_X86_MULTIPLY_H
#define DNL_X86_MULTIPLY_H

/* Each lane of an operand holds one group of neighbours along k:
 *
 *     A       B                   group   sum += a * b by
 *     f32     f32, or narrower    1       vfmadd231ps, after widening B
 *     bf16    bf16                2       vdpbf16ps
 *     u8, s8  s8, u8              4       vpdpbusd, whose first factor is the unsigned one
 *     s16     s8 or u8            2       vpmaddwd and vpaddd, which cannot saturate
 */
DNL_COLD static void dnl_emit_multiply(dnl_generator *g, int sum, dnl_rm a, dnl_rm b)
{
    dnl_type type = g->desc->format.a;
    bool a_first = dnl_is_int8(type) ? type == DNL_U8 : a.place == DNL_IN_REGISTER;
    int first = a_first ? a.base : b.base;
    dnl_rm second = a_first ? b : a;

    if (type == DNL_S16) {
        int products = dnl_take(g);
        dnl_x86_vvm(g->x, DNL_VPMADDWD, products, first, second);
        dnl_x86_vvv(g->x, DNL_VPADDD, sum, sum, products);
        dnl_give(g, products);
    } else {
        dnl_vector_op op = type == DNL_F32    ? DNL_VFMADD231PS
                           : type == DNL_BF16 ? DNL_VDPBF16PS
                                              : DNL_VPDPBUSD;
        dnl_x86_vvm(g->x, op, sum, first, second);
    }
}

static bool dnl_widens_b(dnl_format format)
{
    return format.group * dnl_type_size(format.b) < 4;
}

/* The registers that the step needs for itself. */
static int dnl_multiply_registers(dnl_format format)
{
    return format.a == DNL_S16 ? 1 : dnl_is_fp8(format.b) ? 3 : 0;
}

/* The vector instructions in one step of a tile. */
static double dnl_step_instructions(dnl_format format, int rows, int vectors)
{
    double widening = !dnl_widens_b(format) ? 0 : dnl_is_fp8(format.b) ? 5 : 2;
    return vectors * (rows * (format.a == DNL_S16 ? 2 : 1) + widening);
}

static inline dnl_vector_op dnl_sum_addition(const dnl_generator *g)
{
    return dnl_is_integer(g->desc->format.a) ? DNL_VPADDD : DNL_VADDPS;
}

DNL_COLD static void dnl_emit_add_into(dnl_generator *g, int sum, int other)
{
    dnl_x86_vvv(g->x, dnl_sum_addition(g), sum, sum, other);
    dnl_give(g, other);
}

static int dnl_emit_widen(dnl_generator *g, int reg, dnl_type type)
{
    dnl_step steps[32];
    dnl_program program = dnl_program_in(steps, DNL_COUNT(steps));
    dnl_lane_widen(&program, type, dnl_lane_input(&program));

    dnl_lowering lowering;
    dnl_spot spot = {0, 0, g->lanes, reg};
    int aimed[2] = {-1, -1};
    dnl_prepare_lowering(&lowering, g, &program);
    dnl_lower_program(&lowering, &spot, 1, aimed);
    return spot.reg;
}

/* Gives `count` adjacent groups of B as a factor. If it is `shared` by several multiplies, or
 * cannot be read from memory as it is, it gets a register: pass it to dnl_drop afterwards. */
DNL_COLD static dnl_rm dnl_emit_b_vector(dnl_generator *g, dnl_rm at, int count, bool shared)
{
    dnl_format format = g->desc->format;
    int size = format.group * dnl_type_size(format.b);
    dnl_span span = {at, size, count, size};
    if (dnl_is_whole_vector(g, span) && !shared && format.b != DNL_U8)
        return at;

    int reg = dnl_take(g);
    if (!dnl_widens_b(format)) {
        dnl_emit_load(g, reg, span, DNL_VMOVUPS);
    } else if (format.a == DNL_S16) {
        dnl_emit_load(g, reg, span, format.b == DNL_S8 ? DNL_VPMOVSXBW : DNL_VPMOVZXBW);
    } else if (format.b == DNL_F16) {
        dnl_emit_load(g, reg, span, DNL_VCVTPH2PS);
    } else {
        dnl_emit_load(g, reg, span, dnl_extension(format.b));
        reg = dnl_emit_widen(g, reg, format.b);
    }
    return dnl_reg(reg);
}

static void dnl_drop(dnl_generator *g, dnl_rm factor)
{
    if (factor.place == DNL_IN_REGISTER)
        dnl_give(g, factor.base);
}

static inline int64_t dnl_b_source_step(const dnl_kernel_desc *desc)
{
    return desc->b_source_row * desc->format.group;
}

/* A walk along k, from the addresses in DNL_A and DNL_B. */
typedef struct dnl_walk {
    int64_t steps;
    int64_t a_step, b_step;  /* bytes */
    int multiplies, b_loads; /* in a step */
    int chains;              /* step i adds to the sums of chain i % chains */
    void (*emit_step)(dnl_generator *g, const void *sums, int step);
    const void *sums;
} dnl_walk;

/* Enough multiplies each time round the loop to hide its own instructions. */
enum { DNL_MULTIPLIES_A_PASS = 96, DNL_MAX_UNROLL = 8 };
/* The L1 prefetcher follows each load instruction by itself, and loses track of more than this. */
enum { DNL_B_LOADS_A_PASS = 16 };

/* The steps left over are written out after the loop, so a slightly shorter pass may save code. */
DNL_COLD static int dnl_choose_unroll(const dnl_walk *walk, bool prefetches)
{
    int64_t wanted = dnl_min(DNL_MAX_UNROLL, dnl_div_up(DNL_MULTIPLIES_A_PASS, walk->multiplies));
    wanted = dnl_min(wanted, dnl_max(DNL_B_LOADS_A_PASS / walk->b_loads, 1));
    int best = (int)dnl_round_up(wanted, walk->chains);
    for (int unroll = best - walk->chains; !prefetches && 2 * unroll >= wanted;
         unroll -= walk->chains)
        if (walk->steps % unroll < walk->steps % best)
            best = unroll;
    return best;
}

/* Without a loop along k, each load moves by one stride from tile to tile, which suits the L1
 * prefetcher. Where a few rows wait for B to come from L2, that is worth as much code as the cache
 * of decoded instructions holds. A block of a longer k may wait for memory, and gains less. */
DNL_COLD static bool dnl_writes_out(const dnl_generator *g, const dnl_walk *walk)
{
    enum { FEW_ROWS = 48, FEWEST_TILES = 3, SMALLEST_L1 = 32768, MOST_INSTRUCTIONS = 1100 };
    const dnl_kernel_desc *desc = g->desc;
    int vectors = desc->method == DNL_METHOD_DOT ? g->lanes : walk->b_loads; /* in the whole tile */
    double step = dnl_step_instructions(desc->format, walk->multiplies / walk->b_loads, vectors);
    bool from_l2 = g->packing || desc->cols * desc->k * dnl_type_size(desc->format.b) > SMALLEST_L1;
    return from_l2 && desc->batch == DNL_BATCH_SINGLE && desc->rows <= FEW_ROWS &&
           desc->cols >= (int64_t)FEWEST_TILES * desc->nr &&
           (double)walk->steps * step <= (int)MOST_INSTRUCTIONS / (desc->resumes ? 4 : 1);
}

/* Returns how many steps DNL_A and DNL_B have moved on. The others were reached by offsets. */
DNL_COLD static int64_t dnl_emit_walk(dnl_generator *g, const dnl_walk *walk)
{
    const dnl_kernel_desc *desc = g->desc;
    int unroll = dnl_choose_unroll(walk, desc->prefetch_rate > 0);
    int64_t passes = walk->steps / unroll < 2 || dnl_writes_out(g, walk) ? 0 : walk->steps / unroll;
    double step_bytes =
        (double)walk->multiplies * g->lanes * desc->format.group * desc->prefetch_rate;

    if (passes) {
        DNL_MARK(g->x, "k loop: %d passes of %d steps", (int)passes, unroll);
        dnl_loop loop = dnl_emit_fixed_loop(g, DNL_COUNTER, passes);
        if (desc->prefetch_rate > 0)
            dnl_emit_prefetch(g, unroll * step_bytes);
        for (int step = 0; step < unroll; step++) {
            DNL_MARK(g->x, "k loop: step %d", step);
            walk->emit_step(g, walk->sums, step);
        }
        DNL_MARK(g->x, "k loop: on to the next pass");
        dnl_x86_ri(g->x, DNL_X_ADD_I, DNL_A, unroll * walk->a_step);
        dnl_x86_ri(g->x, DNL_X_ADD_I, DNL_B,
                   unroll * (g->packing ? dnl_b_source_step(desc) : walk->b_step));
        if (g->packing)
            dnl_x86_ri(g->x, DNL_X_ADD_I, DNL_B_COPY, unroll * walk->b_step);
        dnl_emit_loop_end(g, loop);
    }
    for (int step = 0; step < walk->steps - passes * unroll; step++) {
        if (!passes && step % unroll == 0 && desc->prefetch_rate > 0)
            dnl_emit_prefetch(g, (double)dnl_min(unroll, walk->steps - step) * step_bytes);
        DNL_MARK(g->x, "step %d along k", (int)(passes * unroll) + step);
        walk->emit_step(g, walk->sums, step);
    }
    return passes * unroll;
}

/* Points DNL_A and DNL_B at the start of the tile's rows and columns. */
DNL_COLD static void dnl_emit_operand_starts(dnl_generator *g)
{
    const dnl_kernel_desc *desc = g->desc;
    dnl_emit_corner(g, DNL_A, DNL_SLOT_A, desc->layout[DNL_SLOT_A].row, 0);
    dnl_emit_corner(g, g->packing ? DNL_B_COPY : DNL_B, DNL_SLOT_B, 0, desc->b_panel / desc->nr);
    if (g->packing) {
        dnl_x86_rm(g->x, DNL_X_MOV, DNL_B, DNL_ARGUMENT(b_source));
        dnl_emit_offset(g, DNL_B, DNL_COL, dnl_type_size(desc->format.b));
    }
}

#endif

/* ================================================================================================
 * src/x86/interleave.h
 * ============================================================================================= */

/* Makes vectors of groups from a B whose columns are adjacent, as the kernel reads it.
 *
 * Each of a group's rows is loaded as one whole vector, which has the columns of `group` vectors of
 * groups. Unpacking interleaves rows only within each 16 bytes, so a permutation first deals the
 * columns out to those parts, four at a time. For pairs, in AVX2:
 *
 *     loaded      0 1 2 3 4 5 6 7 | 8 9 A B C D E F
 *     dealt       0 1 2 3 8 9 A B | 4 5 6 7 C D E F
 *     low halves  00  11  22  33  | 44  55  66  77
 */
#ifndef DNL_X86_INTERLEAVE_H
#define DNL_X86_INTERLEAVE_H

/* The registers that it takes to make a row of so many vectors, those included. */
DNL_COLD static int dnl_interleave_registers(int group, int vectors)
{
    return (int)dnl_max(vectors + 1, group == 4 && vectors <= 2 ? 4 : group + 1);
}

/* Interleaves the elements of two registers into the first, and the second if `both` are wanted. */
DNL_COLD static void dnl_emit_unpack(dnl_generator *g, int size, int *low, int *high, bool both)
{
    int first = *low, second = *high;
    *low = both ? dnl_take(g) : first;
    dnl_x86_vvv(g->x, size == 1 ? DNL_VPUNPCKLBW : DNL_VPUNPCKLWD, *low, first, second);
    if (both)
        dnl_x86_vvv(g->x, size == 1 ? DNL_VPUNPCKHBW : DNL_VPUNPCKHWD, second, first, second);
    dnl_give(g, both ? first : second);
}

/* Loads the first `depth` of a pair of rows, `stride` apart, and deals out their columns. */
DNL_COLD static void dnl_emit_dealt_rows(dnl_generator *g, dnl_span span, int64_t stride, int depth,
                                         int reg[2])
{
    uint32_t words[16];
    for (int i = 0; i < g->lanes; i++)
        words[i] =
            (uint32_t)((i % 4 / span.size * g->lanes / 4 + i / 4) * span.size + i % span.size);
    bool whole = span.count * span.size == g->x->width;
    dnl_rm rows[] = {span.at, dnl_moved(span.at, stride)};
    for (int i = 0; i < 2; i++) {
        reg[i] = i < depth ? dnl_take(g) : dnl_take_zero(g);
        span.at = rows[i];
        if (i < depth && !whole)
            dnl_emit_load_bytes(g, reg[i], span);
    }
    int order = dnl_take(g);
    dnl_x86_vm(g->x, DNL_VMOVUPS, order, dnl_x86_constant(g->x, words, g->x->width));
    for (int i = 0; i < 2 && i < depth; i++)
        dnl_x86_vvm(g->x, DNL_VPERMPS, reg[i], order, whole ? rows[i] : dnl_reg(reg[i]));
    dnl_give(g, order);
}

/* Interleaves at most a vector of each of `depth` rows. The rest of each group is zeros. */
DNL_COLD static void dnl_emit_interleave(dnl_generator *g, dnl_span span, int64_t stride, int depth,
                                         dnl_rm *result)
{
    int vectors = (int)dnl_div_up(span.count, g->lanes), pairs[2][2];
    for (int i = 0; i < 2 / span.size; i++) {
        dnl_emit_dealt_rows(g, span, stride, depth - 2 * i, pairs[i]);
        dnl_emit_unpack(g, span.size, &pairs[i][0], &pairs[i][1], vectors > 2 / span.size);
        span.at = dnl_moved(span.at, 2 * stride);
    }
    for (int v = 0; v < vectors; v++) {
        if (span.size == 1 && v % 2 == 0)
            dnl_emit_unpack(g, 2, &pairs[0][v / 2], &pairs[1][v / 2], v + 1 < vectors);
        result[v] = dnl_reg(span.size == 1 ? pairs[v % 2][v / 2] : pairs[0][v]);
    }
}

#endif

/* ================================================================================================
 * src/x86/broadcast.h
 * ============================================================================================= */

/* The BRGEMM itself: one register tile of sum_i A_i * B_i, with columns in the lanes.
 *
 *                     B: one row, in `vectors` registers
 *                     [ b0 | b1 | b2 | b3 ]
 *     A[0][k] ->      [ s  | s  | s  | s  ]
 *     A[1][k] ->      [ s  | s  | s  | s  ]      each s += a * b
 *     ...
 *
 * A step loads rows + vectors values and does rows * vectors multiplies, which is why the tile is
 * as large as the registers allow. A small tile has too few sums to hide the multiplier's latency,
 * so it keeps several chains of them, for alternate steps. */
#ifndef DNL_X86_BROADCAST_H
#define DNL_X86_BROADCAST_H

enum { DNL_MAX_CHAINS = 8 }; /* two multipliers with a latency of four cycles */

typedef struct dnl_chains {
    int count;
    int depth; /* how much of a group the step has */
    dnl_registers tile[DNL_MAX_CHAINS];
} dnl_chains;

/* Reads row k of B's source into registers. While the multipliers are busy the store ports are
 * idle, so packing B on its first use costs next to nothing. */
DNL_COLD static void dnl_emit_source_vectors(dnl_generator *g, const dnl_chains *chains, int k,
                                             int vector, dnl_rm *b_row)
{
    const dnl_layout *b = &g->desc->layout[DNL_SLOT_B];
    int group = g->desc->format.group, size = 4 / group;
    int64_t stride = g->packing ? g->desc->b_source_row : b->row / group;
    int count = (int)dnl_min(chains->tile[0].cols - vector * g->lanes, (int64_t)group * g->lanes);
    dnl_span span = {dnl_mem(DNL_B, stride * k * group + (int64_t)vector * g->lanes * size), size,
                     count, size};
    if (group > 1) {
        dnl_emit_interleave(g, span, stride, chains->depth, &b_row[vector]);
    } else {
        b_row[vector] = dnl_reg(dnl_take(g));
        dnl_emit_load(g, b_row[vector].base, span, DNL_VMOVUPS);
    }
    for (int v = vector; g->packing && (v - vector) * g->lanes < count; v++)
        dnl_x86_mv(g->x, DNL_VMOVUPS_TO, dnl_within(g, dnl_mem(DNL_B_COPY, 0), b, k, v),
                   b_row[v].base);
}

/* A[row][k] in every lane. A group that ends early is read with what comes before it, and shifted.
 */
static dnl_rm dnl_emit_a(dnl_generator *g, int row, int k, int depth, bool inside)
{
    const dnl_layout *a = &g->desc->layout[DNL_SLOT_A];
    int missing = a->padded ? 0 : 4 - 4 * depth / g->desc->format.group; /* bytes */
    dnl_rm at = dnl_mem(DNL_A, row * a->row + k * a->col - missing);
    if (inside && !missing)
        return dnl_broadcast(at);
    int reg = dnl_take(g);
    dnl_x86_vm(g->x, DNL_VBROADCASTSS, reg, at);
    if (missing)
        dnl_x86_vmi(g->x, DNL_VPSRLD, reg, dnl_reg(reg), 8 * missing);
    return dnl_reg(reg);
}

/* One step along k: load a row of B, then add it to each row of the tile, scaled by A[row][k]. */
DNL_COLD static void dnl_emit_broadcast_step(dnl_generator *g, const void *sums, int k)
{
    const dnl_chains *chains = (const dnl_chains *)sums;
    const dnl_registers *tile = &chains->tile[k % chains->count];
    const dnl_layout *b = &g->desc->layout[DNL_SLOT_B];
    /* AVX-512 can broadcast inside the multiply, which pays if A's value is used only once. */
    dnl_format format = g->desc->format;
    bool a_inside =
        dnl_is_avx512(g) && tile->vectors == 1 && format.a != DNL_U8 && format.a != DNL_S16;
    bool from_source = g->packing || g->desc->interleaves_b;
    dnl_rm b_row[DNL_MAX_VECTORS];
    for (int v = tile->vectors - 1; from_source && v >= 0; v--)
        if (v % format.group == 0)
            dnl_emit_source_vectors(g, chains, k, v, b_row);

    for (int row = 0; row < tile->rows; row++) {
        dnl_rm factor = dnl_emit_a(g, row, k, chains->depth, a_inside);
        for (int v = 0; v < tile->vectors; v++) {
            if (row == 0 && !from_source)
                b_row[v] = dnl_emit_b_vector(g, dnl_within(g, dnl_mem(DNL_B, 0), b, k, v),
                                             b->padded ? g->lanes : dnl_lanes_in(g, tile->cols, v),
                                             tile->rows > 1 || a_inside);
            dnl_emit_multiply(g, tile->reg[row * tile->vectors + v], factor, b_row[v]);
            if (row == tile->rows - 1)
                dnl_drop(g, b_row[v]);
        }
        dnl_drop(g, factor);
    }
}

/* One term: its whole groups, and then what is left of k. Returns as dnl_emit_walk does. */
DNL_COLD static int64_t dnl_emit_term(dnl_generator *g, const dnl_walk *walk)
{
    int64_t moved = dnl_emit_walk(g, walk);
    dnl_chains last = *(const dnl_chains *)walk->sums;
    last.depth = (int)(g->desc->k % g->desc->format.group);
    if (last.depth) {
        DNL_MARK(g->x, "the tail of k");
        dnl_emit_broadcast_step(g, &last, (int)(walk->steps - moved));
    }
    return moved;
}

/* The batch-reduce loop: the sums stay in their registers from one term to the next. */
DNL_COLD static void dnl_emit_terms(dnl_generator *g, const dnl_walk *walk)
{
    dnl_x86 *x = g->x;
    DNL_MARK(x, g->desc->batch == DNL_BATCH_SINGLE ? "point at A and B" : "batch loop: a term");
    if (g->desc->batch == DNL_BATCH_SINGLE) {
        dnl_emit_operand_starts(g);
        dnl_emit_term(g, walk);
    } else if (g->desc->batch == DNL_BATCH_STRIDED) {
        dnl_emit_operand_starts(g);
        dnl_loop loop = dnl_emit_loop(g, DNL_TERMS, DNL_ARGUMENT(count));
        int64_t moved = dnl_emit_term(g, walk);
        DNL_MARK(x, "batch loop: on to the next term");
        if (moved) {
            dnl_x86_ri(x, DNL_X_SUB_I, DNL_A, moved * walk->a_step);
            dnl_x86_ri(x, DNL_X_SUB_I, DNL_B, moved * walk->b_step);
        }
        dnl_x86_rm(x, DNL_X_ADD, DNL_A, DNL_ARGUMENT(a_step));
        dnl_x86_rm(x, DNL_X_ADD, DNL_B, DNL_ARGUMENT(b_step));
        dnl_emit_loop_end(g, loop);
    } else {
        dnl_x86_rm(x, DNL_X_MOV, DNL_PAIR, DNL_ARGUMENT(pairs));
        dnl_loop loop = dnl_emit_loop(g, DNL_TERMS, DNL_ARGUMENT(count));
        dnl_emit_operand_starts(g);
        dnl_x86_rm(x, DNL_X_ADD, DNL_A, dnl_mem(DNL_PAIR, offsetof(dnl_pair, a)));
        dnl_x86_rm(x, DNL_X_ADD, DNL_B, dnl_mem(DNL_PAIR, offsetof(dnl_pair, b)));
        dnl_emit_term(g, walk);
        DNL_MARK(x, "batch loop: on to the next term");
        dnl_x86_ri(x, DNL_X_ADD_I, DNL_PAIR, sizeof(dnl_pair));
        dnl_emit_loop_end(g, loop);
    }
}

/* The registers that a tile needs: its sums, a row of B, one value of A, and the step's own. */
static int dnl_broadcast_registers(dnl_format format, int rows, int vectors, int chains)
{
    return rows * vectors * chains + (rows > 1 ? vectors : 1) + 1 + dnl_multiply_registers(format);
}

/* The chains that keep the multipliers busy, if there are registers and steps enough for them. */
DNL_COLD static int dnl_broadcast_chains(dnl_format format, int registers, int rows, int vectors,
                                         int64_t k)
{
    int chains = 1;
    while (rows * vectors * chains < DNL_MAX_CHAINS && k / format.group >= (int64_t)4 * chains &&
           dnl_broadcast_registers(format, rows, vectors, 2 * chains) <= registers)
        chains *= 2;
    return chains;
}

/* Gives the tile its registers, holding zeros or the operand `seed`. */
DNL_COLD static void dnl_emit_first_sums(dnl_generator *g, dnl_registers *tile, int seed)
{
    const dnl_layout *layout = &g->desc->layout[seed];
    dnl_rm corner = seed ? dnl_emit_address(g, DNL_LOADS, seed) : dnl_reg(0);
    for (int i = 0; i < tile->rows * tile->vectors; i++) {
        int reg = dnl_take(g), row = i / tile->vectors, vector = i % tile->vectors;
        dnl_rm at = dnl_within(g, corner, layout, row, vector);
        if (!seed)
            dnl_emit_zero(g, reg);
        else if (row > 0 && layout->row == 0)
            dnl_x86_vm(g->x, DNL_VMOVUPS, reg, dnl_reg(tile->reg[vector]));
        else
            dnl_emit_load(g, reg,
                          dnl_span_of(g, at, layout, 4, dnl_lanes_in(g, tile->cols, vector)),
                          DNL_VMOVUPS);
        tile->reg[i] = (uint8_t)reg;
    }
}

DNL_COLD static void dnl_emit_broadcast_tile(dnl_generator *g, dnl_registers *tile)
{
    const dnl_kernel_desc *desc = g->desc;
    int size = tile->rows * tile->vectors;
    dnl_chains chains;
    chains.count = desc->chains;
    chains.depth = desc->format.group;
    if (chains.depth > 1 && (g->packing || desc->interleaves_b))
        dnl_emit_group_mask(g, DNL_MASK_K, tile->cols, chains.depth);
    if (desc->row_counts == DNL_ROWS_ANY && tile->rows < desc->mr)
        chains.count = dnl_broadcast_chains(desc->format, dnl_free_count(g), tile->rows,
                                            desc->nr / g->lanes, desc->k);
    DNL_MARK(g->x, "start the sums from %s", desc->seed ? "the bias" : "zero");
    for (int c = 0; c < chains.count; c++) {
        chains.tile[c] = *tile;
        dnl_emit_first_sums(g, &chains.tile[c], c == 0 ? desc->seed : 0);
    }

    dnl_walk walk = {desc->k / desc->format.group,
                     desc->layout[DNL_SLOT_A].col,
                     desc->layout[DNL_SLOT_B].row,
                     size,
                     tile->vectors,
                     chains.count,
                     dnl_emit_broadcast_step,
                     &chains};
    if (desc->k)
        dnl_emit_terms(g, &walk);

    DNL_MARK(g->x, "add up the %d chains", chains.count);
    for (int half = chains.count / 2; half; half /= 2)
        for (int c = 0; c < half; c++)
            for (int i = 0; i < size; i++)
                dnl_emit_add_into(g, chains.tile[c].reg[i], chains.tile[c + half].reg[i]);
    *tile = chains.tile[0];
}

#endif

/* ================================================================================================
 * src/x86/dot.h
 * ============================================================================================= */

/* A register tile with k in the lanes, for when there are too few columns to fill them, or too few
 * rows to pay for transposing B.
 *
 * Each element is a dot product of a row of A and a column of B, summed in a vector of its own,
 * a few columns at a time. A tree of merges then adds up each vector's lanes and lines the totals
 * up side by side, so the tile ends as one vector a row, like any other. */
#ifndef DNL_X86_DOT_H
#define DNL_X86_DOT_H

enum { DNL_MAX_DOT_COLS = 8, DNL_MAX_DOT_ROWS = 8, DNL_MAX_DOT_CHAINS = 8 };

typedef struct dnl_dots {
    int rows, cols, chains;
    int first_col;
    int depth; /* the elements along k in a step: fewer in the last */
    int sum[DNL_MAX_DOT_CHAINS][DNL_MAX_DOT_ROWS][DNL_MAX_DOT_COLS];
} dnl_dots;

/* The columns that are summed together. More of them share A's loads, and stream more of B
 * at once. */
static int dnl_dot_cols(int lanes, int mr)
{
    return mr * DNL_MAX_DOT_COLS <= lanes ? DNL_MAX_DOT_COLS : DNL_MAX_DOT_COLS / 2;
}

/* The registers that a tile needs: its sums, finished columns that wait for their merge, a column
 * of A, one vector of B, and the step's own. */
static int dnl_dot_registers(dnl_format format, int lanes, int mr, int64_t cols, int chains)
{
    int together = dnl_dot_cols(lanes, mr),
        waiting = (cols > together) + (cols > (int64_t)3 * together);
    return mr * ((int)dnl_min(cols, together) * chains + waiting + 1) + 1 +
           dnl_multiply_registers(format);
}

/* Loads a step's part of a line that needs no widening. */
DNL_COLD static int dnl_emit_dot_line(dnl_generator *g, dnl_rm at, int depth)
{
    int group = g->desc->format.group, reg = dnl_take(g);
    int size = g->desc->k % group ? 4 / group : 4; /* of what the mask counts */
    dnl_span span = {at, size, depth * (4 / group) / size, size};
    if (depth == g->lanes * group)
        dnl_x86_vm(g->x, DNL_VMOVUPS, reg, at);
    else
        dnl_emit_load_bytes(g, reg, span);
    return reg;
}

DNL_COLD static void dnl_emit_dot_step(dnl_generator *g, const void *sums, int step)
{
    const dnl_dots *dots = (const dnl_dots *)sums;
    const dnl_layout *a = &g->desc->layout[DNL_SLOT_A], *b = &g->desc->layout[DNL_SLOT_B];
    int64_t k = (int64_t)step * g->lanes;
    int a_col[DNL_MAX_DOT_ROWS], group = g->desc->format.group;

    for (int row = 0; row < dots->rows; row++)
        a_col[row] = dnl_emit_dot_line(g, dnl_mem(DNL_A, row * a->row + k * a->col), dots->depth);
    for (int col = 0; col < dots->cols; col++) {
        dnl_rm at = dnl_mem(DNL_B, (dots->first_col + col) * b->col + k * b->row);
        dnl_rm factor = dots->depth % group
                            ? dnl_reg(dnl_emit_dot_line(g, at, dots->depth))
                            : dnl_emit_b_vector(g, at, dots->depth / group, dots->rows > 1);
        for (int row = 0; row < dots->rows; row++)
            dnl_emit_multiply(g, dots->sum[step % dots->chains][row][col], dnl_reg(a_col[row]),
                              factor);
        dnl_drop(g, factor);
    }
    for (int row = 0; row < dots->rows; row++)
        dnl_give(g, a_col[row]);
}

/* Each of `left` and `right` holds parts of the sums of `cols` columns. Afterwards `left` holds
 * half as many parts of them all. Where there is no right side, pass the left one twice. */
static void dnl_emit_merge(dnl_generator *g, int left, int right, int cols)
{
    static const struct dnl_merge {
        dnl_vector_op first, second;
        int first_pick, second_pick;
    } merges[] = {
        {DNL_VUNPCKLPS, DNL_VUNPCKHPS, DNL_NO_IMMEDIATE, DNL_NO_IMMEDIATE}, /* single lanes */
        {DNL_VSHUFPS, DNL_VSHUFPS, 0x44, 0xEE},                             /* pairs */
        {DNL_VPERM2F128, DNL_VPERM2F128, 0x20, 0x31},                       /* fours, of two */
        {DNL_VSHUFF32X4, DNL_VSHUFF32X4, 0x88, 0xDD},                       /* fours, of four */
    };
    const struct dnl_merge *merge = &merges[cols < 4 ? cols - 1 : 2 + dnl_is_avx512(g)];
    int other = dnl_take(g);
    dnl_x86_vvmi(g->x, merge->first, other, left, dnl_reg(right), merge->first_pick);
    dnl_x86_vvmi(g->x, merge->second, left, left, dnl_reg(right), merge->second_pick);
    dnl_emit_add_into(g, left, other);
    if (right != left)
        dnl_give(g, right);
}

/* Sums a few columns along k, and merges them into one register for each row. */
DNL_COLD static void dnl_emit_dots(dnl_generator *g, int rows, int first_col, int cols,
                                   uint8_t *result)
{
    const dnl_kernel_desc *desc = g->desc;
    dnl_dots dots;
    dots.rows = rows;
    dots.cols = cols;
    dots.chains = desc->chains;
    dots.first_col = first_col;
    dots.depth = g->lanes * desc->format.group;
    DNL_MARK(g->x, "start the sums of %d columns from zero", cols);
    for (int i = 0; i < dots.chains * rows * cols; i++)
        dots.sum[i / cols / rows][i / cols % rows][i % cols] = dnl_take_zero(g);

    dnl_walk walk = {desc->k / dots.depth,
                     desc->layout[DNL_SLOT_A].col * g->lanes,
                     desc->layout[DNL_SLOT_B].row * g->lanes,
                     rows * cols,
                     cols,
                     dots.chains,
                     dnl_emit_dot_step,
                     &dots};
    dnl_emit_operand_starts(g);
    int64_t moved = dnl_emit_walk(g, &walk);
    dots.depth = (int)(desc->k % dots.depth);
    DNL_MARK(g->x, "the tail of k");
    if (dots.depth)
        dnl_emit_dot_step(g, &dots, (int)(walk.steps - moved));

    DNL_MARK(g->x, "add up the lanes of each sum");
    for (int row = 0; row < rows; row++) {
        const int *sum = dots.sum[0][row];
        for (int half = dots.chains / 2; half; half /= 2)
            for (int i = 0; i < half * cols; i++)
                dnl_emit_add_into(g, dots.sum[i / cols][row][i % cols],
                                  dots.sum[i / cols + half][row][i % cols]);
        for (int half = 1; half < dnl_dot_cols(g->lanes, desc->mr); half *= 2)
            for (int col = 0; col < cols; col += 2 * half)
                dnl_emit_merge(g, sum[col], sum[col + half < cols ? col + half : col], half);
        result[row] = (uint8_t)sum[0];
    }
}

/* The upper part of the tree, over the `span` columns from `first`. */
DNL_COLD static void dnl_emit_dot_tree(dnl_generator *g, const dnl_registers *tile, int first,
                                       int span, uint8_t *result)
{
    if (span == dnl_dot_cols(g->lanes, g->desc->mr)) {
        dnl_emit_dots(g, tile->rows, first, (int)dnl_min(span, tile->cols - first), result);
        return;
    }
    int half = span / 2;
    uint8_t right[DNL_MAX_DOT_ROWS];
    dnl_emit_dot_tree(g, tile, first, half, result);
    if (first + half < tile->cols)
        dnl_emit_dot_tree(g, tile, first + half, half, right);
    else
        memcpy(right, result, (size_t)tile->rows);
    for (int row = 0; row < tile->rows; row++)
        dnl_emit_merge(g, result[row], right[row], half);
}

/* The mask for the tail of k counts groups if they are whole, and otherwise elements. */
static void dnl_emit_dot_mask(dnl_generator *g)
{
    int group = g->desc->format.group, unit = g->desc->k % group ? 1 : group;
    dnl_emit_group_mask(g, DNL_MASK_K, g->desc->k / unit, group / unit);
}

static void dnl_emit_dot_tile(dnl_generator *g, dnl_registers *tile)
{
    dnl_emit_dot_tree(g, tile, 0, g->lanes, tile->reg);
}

#endif

/* ================================================================================================
 * src/x86/weave.h
 * ============================================================================================= */

/* Transposes a few rows that lie woven together, as the channels of pixels do, without leaving the
 * registers of AVX-512.
 *
 *     woven    a0 b0 c0 a1 b1 c1 a2 b2 | c2 a3 b3 c3 a4 b4 c4 a5 | b5 c5 a6 b6 c6 a7 b7 c7
 *     apart    a0 a1 a2 a3 a4 a5 a6 a7 | b0 b1 b2 b3 b4 b5 b6 b7 | c0 c1 c2 c3 c4 c5 c6 c7
 *
 * An even number of rows is halved, by parting the even lanes from the odd. With an odd number, no
 * two of a row's elements are in the same lane, so blends collect it and a permutation sorts it.
 * Weaving takes the same steps backward. */
#ifndef DNL_X86_WEAVE_H
#define DNL_X86_WEAVE_H

enum { DNL_MOST_WOVEN_ROWS = 8 };

/* Returns a new register, whose lanes are those that `order` picks from the 32 of two others. */
DNL_COLD static int dnl_emit_pick(dnl_generator *g, dnl_rm order, int low, int high)
{
    int to = dnl_take(g);
    dnl_x86_vm(g->x, DNL_VMOVUPS, to, order);
    dnl_x86_vvv(g->x, DNL_VPERMI2PS, to, low, high);
    return to;
}

/* Parts the even lanes from the odd, or weaves them, in pairs of registers `step` apart. */
DNL_COLD static void dnl_emit_halving(dnl_generator *g, dnl_registers *tile, int step, bool weaves)
{
    uint32_t order[2][16];
    for (int i = 0; i < 32; i++)
        order[i / 16][i % 16] = (uint32_t)(weaves ? i / 2 + i % 2 * 16 : i % 16 * 2 + i / 16);
    int orders[2];
    for (int i = 0; i < 2; i++) {
        orders[i] = dnl_take(g);
        dnl_x86_vm(g->x, DNL_VMOVUPS, orders[i], dnl_x86_constant(g->x, order[i], 64));
    }
    for (int i = 0; i < tile->rows; i++) {
        if (i & step)
            continue;
        int low = tile->reg[i], high = tile->reg[i + step];
        tile->reg[i] = (uint8_t)dnl_emit_pick(g, dnl_reg(orders[0]), low, high);
        tile->reg[i + step] = (uint8_t)dnl_emit_pick(g, dnl_reg(orders[1]), low, high);
        dnl_give(g, low);
        dnl_give(g, high);
    }
    dnl_give(g, orders[0]);
    dnl_give(g, orders[1]);
}

/* The two steps for `step` sets, each of an odd number of registers that are `step` apart. */
DNL_COLD static void dnl_emit_sorting(dnl_generator *g, dnl_registers *tile, int step, bool weaves)
{
    for (int i = 0; i < tile->rows; i++) {
        uint32_t order[16];
        for (int col = 0; col < 16; col++) {
            int lane = (col * (tile->rows / step) + i / step) % 16;
            order[weaves ? lane : col] = (uint32_t)(weaves ? col : lane);
        }
        int from = tile->reg[i];
        tile->reg[i] = (uint8_t)dnl_emit_pick(g, dnl_x86_constant(g->x, order, 64), from, from);
        dnl_give(g, from);
    }
}

DNL_COLD static void dnl_emit_blending(dnl_generator *g, dnl_registers *tile, int step, bool weaves)
{
    dnl_registers from = *tile;
    int rows = tile->rows / step;
    for (int tooth = 0; tooth < rows; tooth++) {
        uint64_t lanes = 0;
        for (int lane = tooth; lane < 16; lane += rows)
            lanes |= 1U << lane;
        dnl_emit_mask(g, DNL_MASK_COMB, tooth ? lanes : 0);
        for (int woven = 0; woven < tile->rows; woven++) {
            int apart = (woven / step * 16 + tooth) % rows * step + woven % step;
            uint8_t *to = &tile->reg[weaves ? woven : apart];
            int source = from.reg[weaves ? apart : woven], before = *to;
            *to = (uint8_t)(tooth == 0 ? source : tooth == 1 ? dnl_take(g) : before);
            if (tooth)
                dnl_x86_vvm(g->x, DNL_VBLENDMPS, *to, before,
                            dnl_masked(dnl_reg(source), DNL_MASK_COMB, false));
        }
    }
    for (int i = 0; i < tile->rows; i++)
        dnl_give(g, from.reg[i]);
}

/* The tile has one register for each row. */
DNL_COLD static void dnl_emit_weave(dnl_generator *g, dnl_registers *tile, bool weaves)
{
    int sets = tile->rows & -tile->rows;
    for (int step = 1; !weaves && step < sets; step *= 2)
        dnl_emit_halving(g, tile, step, false);
    if (sets < tile->rows) {
        (weaves ? dnl_emit_sorting : dnl_emit_blending)(g, tile, sets, weaves);
        (weaves ? dnl_emit_blending : dnl_emit_sorting)(g, tile, sets, weaves);
    }
    for (int step = sets / 2; weaves && step; step /= 2)
        dnl_emit_halving(g, tile, step, true);
}

/* Whether an operand's rows are woven: adjacent, and with no gap between columns. */
static inline bool dnl_is_woven(const dnl_generator *g, const dnl_layout *layout)
{
    int64_t rows = g->desc->rows;
    return dnl_is_avx512(g) && g->desc->row_counts == DNL_ROWS_EXACT && rows > 1 &&
           rows <= DNL_MOST_WOVEN_ROWS && layout->col == rows * layout->row;
}

#endif

/* ================================================================================================
 * src/x86/transpose.h
 * ============================================================================================= */

/* A register tile read from an operand whose elements are adjacent down each column.
 *
 * Loads and shuffles share the work. A run of a column's rows goes straight to the part of a
 * register where that column belongs, and a 4 x 4 transposition within every 16 bytes does the
 * rest. AVX-512 is short of loads, so where it can it takes runs of eight, at the price of one more
 * shuffle. */
#ifndef DNL_X86_TRANSPOSE_H
#define DNL_X86_TRANSPOSE_H

/* Puts `run` adjacent elements into one part of `to`. Part 0 comes first, and clears the others. */
DNL_COLD static void dnl_emit_load_part(dnl_generator *g, int to, int part, int run, dnl_rm at)
{
    dnl_type type = g->desc->format.a;
    dnl_vector_op insert = run == 8 ? DNL_VINSERTF32X8 : DNL_VINSERTF128;
    if (part == 0) {
        dnl_x86_vm(g->x, dnl_extension(type), to, dnl_sized(at, 4 * run));
    } else if (dnl_type_size(type) == 4) {
        dnl_x86_vvmi(g->x, insert, to, to, at, part);
    } else {
        int wide = dnl_take(g);
        dnl_x86_vm(g->x, dnl_extension(type), wide, dnl_sized(at, 4 * run));
        dnl_x86_vvmi(g->x, insert, to, to, dnl_reg(wide), part);
        dnl_give(g, wide);
    }
}

DNL_COLD static void dnl_emit_transpose_4x4(dnl_generator *g, uint8_t reg[4])
{
    enum { LOW_PAIRS = 0x44, HIGH_PAIRS = 0xEE };
    dnl_x86 *x = g->x;
    int a = reg[0], b = reg[1], c = reg[2], d = reg[3], t = dnl_take(g);
    dnl_x86_vvv(x, DNL_VUNPCKLPS, t, a, b); /* t = a0 b0 a1 b1 */
    dnl_x86_vvv(x, DNL_VUNPCKHPS, b, a, b); /* b = a2 b2 a3 b3 */
    dnl_x86_vvv(x, DNL_VUNPCKLPS, a, c, d); /* a = c0 d0 c1 d1 */
    dnl_x86_vvv(x, DNL_VUNPCKHPS, d, c, d); /* d = c2 d2 c3 d3 */
    dnl_x86_vvmi(x, DNL_VSHUFPS, c, t, dnl_reg(a), LOW_PAIRS);
    dnl_x86_vvmi(x, DNL_VSHUFPS, a, t, dnl_reg(a), HIGH_PAIRS);
    dnl_x86_vvmi(x, DNL_VSHUFPS, t, b, dnl_reg(d), LOW_PAIRS);
    dnl_x86_vvmi(x, DNL_VSHUFPS, d, b, dnl_reg(d), HIGH_PAIRS);
    dnl_give(g, b);
    reg[0] = (uint8_t)c;
    reg[1] = (uint8_t)a;
    reg[2] = (uint8_t)t;
}

/* After runs of eight, each register holds half of two rows: these get their halves together. */
static void dnl_emit_exchange_halves(dnl_generator *g, uint8_t *upper, const uint8_t *lower)
{
    enum { EVEN_PARTS = 0x88, ODD_PARTS = 0xDD };
    int joined = dnl_take(g);
    dnl_x86_vvmi(g->x, DNL_VSHUFF32X4, joined, *upper, dnl_reg(*lower), EVEN_PARTS);
    dnl_x86_vvmi(g->x, DNL_VSHUFF32X4, *lower, *upper, dnl_reg(*lower), ODD_PARTS);
    dnl_give(g, *upper);
    *upper = (uint8_t)joined;
}

static inline bool dnl_reads_woven(const dnl_generator *g)
{
    return dnl_type_size(g->desc->format.a) == 4 && dnl_is_woven(g, &g->desc->layout[DNL_SLOT_A]);
}

DNL_COLD static void dnl_emit_unwoven_tile(dnl_generator *g, dnl_registers *tile, dnl_rm corner)
{
    for (int i = 0; i < tile->rows; i++) {
        int count = dnl_lanes_in(g, tile->rows * tile->cols, i);
        dnl_span span = {dnl_moved(corner, (int64_t)i * g->x->width), 4, count, 4};
        tile->reg[i] = (uint8_t)(count > 0 ? dnl_take(g) : dnl_take_zero(g));
        if (count > 0)
            dnl_emit_load(g, tile->reg[i], span, DNL_VMOVUPS);
    }
    dnl_emit_weave(g, tile, false);
}

/* The tile is one vector wide. Unless it is woven, it has one row or a multiple of four. */
DNL_COLD static void dnl_emit_transposed_tile(dnl_generator *g, dnl_registers *tile, dnl_rm corner)
{
    const dnl_layout *layout = &g->desc->layout[DNL_SLOT_A];
    DNL_MARK(g->x, "load and transpose");
    if (dnl_reads_woven(g)) {
        dnl_emit_unwoven_tile(g, tile, corner);
        return;
    }
    int run = dnl_is_avx512(g) && tile->rows % 8 == 0 && tile->cols > 8 ? 8 : 4;
    for (int row = 0; row < tile->rows; row++) {
        int first_col = row % run / 4 * 8 + row % 4;
        tile->reg[row] = (uint8_t)(first_col < tile->cols ? dnl_take(g) : dnl_take_zero(g));
    }
    if (tile->rows == 1) {
        dnl_type type = g->desc->format.a;
        dnl_span span = {corner, dnl_type_size(type), tile->cols, layout->col};
        dnl_emit_load(g, tile->reg[0], span, dnl_extension(type));
        return;
    }

    /* Column by column, so that each cache line is visited once even if they all share a set. */
    int parts = g->lanes / run;
    for (int col = 0; col < tile->cols; col++)
        for (int row = 0; row < tile->rows; row += run)
            dnl_emit_load_part(g, tile->reg[row + col / 4 / parts * 4 + col % 4], col / 4 % parts,
                               run, dnl_moved(corner, row * layout->row + col * layout->col));
    for (int row = 0; row < tile->rows; row += 4)
        dnl_emit_transpose_4x4(g, &tile->reg[row]);
    for (int row = 0; run == 8 && row < tile->rows; row++)
        if (row % 8 < 4)
            dnl_emit_exchange_halves(g, &tile->reg[row], &tile->reg[row + 4]);
}

#endif

/* ================================================================================================
 * src/x86/convention.h
 * ============================================================================================= */

/* A kernel's entry and exit, under the two calling conventions of x86-64. */
#ifndef DNL_X86_CONVENTION_H
#define DNL_X86_CONVENTION_H

typedef enum dnl_convention { DNL_SYSTEM_V, DNL_WIN64 } dnl_convention;

/* The registers that the kernel uses and the convention preserves. */
static int dnl_saved_registers(const dnl_generator *g, dnl_convention convention, int saved[4])
{
    int count = 0;
    if (convention == DNL_WIN64) {
        saved[count++] = DNL_RSI;
        saved[count++] = DNL_RDI;
    }
    if (g->desc->prefetch_rate > 0) {
        saved[count++] = DNL_AHEAD;
        saved[count++] = DNL_AHEAD_END;
    }
    return count;
}

/* Win64 also preserves the low 16 bytes of vector registers 6 to 15. */
DNL_COLD static void dnl_emit_win64_vectors(dnl_generator *g, dnl_vector_op move)
{
    for (int reg = 6; reg < 16; reg++)
        dnl_x86_vm(g->x, move, reg, dnl_sized(dnl_local(DNL_FRAME_SAVED + 16 * (reg - 6)), 16));
}

/* Returns where the function starts. `extra` is the stack wanted from DNL_FRAME_BYTES on. */
DNL_COLD static dnl_label dnl_emit_entry(dnl_generator *g, dnl_convention convention, int extra)
{
    enum { CODE_ALIGNMENT = 16, FRAME_ALIGNMENT = 64, PAGE = 4096 };
    dnl_x86 *x = g->x;
    while (x->size % CODE_ALIGNMENT && !x->error)
        dnl_x86_bare(x, DNL_X_INT3);
    dnl_label start = dnl_x86_here(x);

    int saved[4], count = dnl_saved_registers(g, convention, saved);
    DNL_MARK(x, "entry");
    dnl_x86_m(x, DNL_X_PUSH, dnl_reg(DNL_RBP));
    dnl_x86_rm(x, DNL_X_MOV, DNL_RBP, dnl_reg(DNL_RSP));
    for (int i = 0; i < count; i++)
        dnl_x86_m(x, DNL_X_PUSH, dnl_reg(saved[i]));
    /* Windows grows a stack page by page, so a large frame touches each in turn. */
    for (int depth = PAGE - FRAME_ALIGNMENT; depth < DNL_FRAME_BYTES + extra; depth += PAGE)
        dnl_x86_rm(x, DNL_X_MOV, DNL_RAX, dnl_mem(DNL_RSP, -depth));
    dnl_x86_ri(x, DNL_X_SUB_I, DNL_RSP, DNL_FRAME_BYTES + extra);
    dnl_x86_ri(x, DNL_X_AND_I, DNL_RSP, -FRAME_ALIGNMENT);
    if (convention == DNL_WIN64) {
        dnl_emit_win64_vectors(g, DNL_VMOVUPS_TO);
        dnl_x86_rm(x, DNL_X_MOV, DNL_CALL, dnl_reg(DNL_RCX));
    }
    return start;
}

DNL_COLD static void dnl_emit_exit(dnl_generator *g, dnl_convention convention)
{
    dnl_x86 *x = g->x;
    int saved[4], count = dnl_saved_registers(g, convention, saved);
    DNL_MARK(x, "exit");
    dnl_x86_bare(x, DNL_X_VZEROUPPER); /* or the caller's SSE code would crawl */
    if (convention == DNL_WIN64)
        dnl_emit_win64_vectors(g, DNL_VMOVUPS);
    dnl_x86_rm(x, DNL_X_LEA, DNL_RSP, dnl_mem(DNL_RBP, (int64_t)-8 * count));
    while (count)
        dnl_x86_m(x, DNL_X_POP, dnl_reg(saved[--count]));
    dnl_x86_m(x, DNL_X_POP, dnl_reg(DNL_RBP));
    dnl_x86_bare(x, DNL_X_RET);
}

#endif

/* ================================================================================================
 * src/x86/turn.h
 * ============================================================================================= */

/* The epilogue of a product whose output is adjacent down the columns, which is how a product with
 * few columns gets its rows into the lanes.
 *
 * The tile goes to the stack, and comes back transposed, one vector's width at a time. The program
 * then runs as it would in a kernel with rows and columns exchanged. */
#ifndef DNL_X86_TURN_H
#define DNL_X86_TURN_H

enum { DNL_TURNING_BYTES = DNL_MAX_VECTORS * 64 };

/* Partial sums are stored as they are. */
static inline bool dnl_turns(const dnl_kernel_desc *desc)
{
    return desc->turned && desc->program->steps[desc->program->count - 1].slot == DNL_SLOT_DST;
}

/* Describes the exchanged kernel, whose slot A is the tile's copy. Returns whether all that the
 * program loads and stores is woven, so that a transposed tile is just one long row. */
DNL_COLD static bool dnl_describe_turned(const dnl_generator *g, const dnl_registers *tile,
                                         dnl_kernel_desc *turned)
{
    const dnl_kernel_desc *desc = g->desc;
    bool woven = tile->rows == desc->rows;
    for (int i = 0; i < desc->program->count; i++) {
        const dnl_step *step = &desc->program->steps[i];
        if (step->op != DNL_LANE_LOAD && step->op != DNL_LANE_STORE)
            continue;
        const dnl_layout *layout = &desc->layout[step->slot];
        dnl_layout exchanged = {layout->col, layout->row, false};
        turned->layout[step->slot] = exchanged;
        woven = woven && dnl_is_woven(g, layout);
    }
    turned->layout[DNL_SLOT_A].row = 4;
    turned->layout[DNL_SLOT_A].col = (int64_t)tile->vectors * g->x->width;
    turned->format.a = DNL_F32;
    turned->rows = turned->cols = DNL_MAX_VECTORS; /* several tiles, and no tail of its own */
    return woven;
}

/* Finishes `cols` of the tile's columns, from the copy's byte DNL_B on. */
DNL_COLD static void dnl_emit_turned_part(dnl_lowering *l, int rows, int cols, bool woven)
{
    dnl_generator *g = l->g;
    dnl_rm copy = dnl_indexed(DNL_RSP, DNL_B, 0, DNL_FRAME_BYTES);
    dnl_registers part = {
        woven ? rows : (int)dnl_round_up(cols, 4), woven ? rows * cols : rows, 1, {0}};
    dnl_give_all(g);
    if (woven) {
        for (int row = 0; row < rows; row++) {
            part.reg[row] = (uint8_t)dnl_take(g);
            dnl_x86_vm(g->x, DNL_VMOVUPS, part.reg[row],
                       dnl_moved(copy, row * g->desc->layout[DNL_SLOT_A].col));
        }
        dnl_emit_weave(g, &part, true);
    } else {
        dnl_emit_transposed_tile(g, &part, copy);
    }
    part.rows = woven ? 1 : cols;
    part.vectors = (int)dnl_div_up(part.cols, g->lanes);
    dnl_emit_tail_mask(g, DNL_MASK_K, part.cols);
    dnl_emit_epilogue(l, &part);
}

DNL_COLD static void dnl_emit_exchange(dnl_x86 *x)
{
    dnl_x86_rm(x, DNL_X_MOV, DNL_TEMP, dnl_reg(DNL_ROW));
    dnl_x86_rm(x, DNL_X_MOV, DNL_ROW, dnl_reg(DNL_COL));
    dnl_x86_rm(x, DNL_X_MOV, DNL_COL, dnl_reg(DNL_TEMP));
}

DNL_COLD static void dnl_emit_turned_epilogue(dnl_lowering *l, const dnl_registers *tile)
{
    dnl_generator *g = l->g;
    dnl_x86 *x = g->x;
    const dnl_kernel_desc *desc = g->desc;
    dnl_kernel_desc turned = *desc;
    bool woven = dnl_describe_turned(g, tile, &turned);
    int whole = tile->cols / g->lanes * g->lanes;
    DNL_MARK(x, "copy the tile to the stack, to read it back transposed");
    dnl_emit_tile_copy(g, tile, dnl_local(DNL_FRAME_BYTES));
    dnl_emit_exchange(x);
    g->desc = &turned;

    dnl_x86_ri(x, DNL_X_MOV_I, DNL_B, 0);
    if (whole) {
        dnl_label top = dnl_x86_here(x);
        dnl_emit_turned_part(l, tile->rows, g->lanes, woven);
        dnl_x86_ri(x, DNL_X_ADD_I, DNL_ROW, g->lanes);
        dnl_x86_ri(x, DNL_X_ADD_I, DNL_B, x->width);
        dnl_x86_ri(x, DNL_X_CMP_I, DNL_B, (int64_t)4 * whole);
        dnl_x86_jump(x, DNL_IF_LESS, top);
    }
    if (tile->cols > whole)
        dnl_emit_turned_part(l, tile->rows, tile->cols - whole, woven);
    dnl_x86_ri(x, DNL_X_SUB_I, DNL_ROW, whole);

    g->desc = desc;
    dnl_emit_exchange(x);
}

#endif

/* ================================================================================================
 * src/x86/function.h
 * ============================================================================================= */

/* A whole kernel as a function: the loops over its tiles, and what each tile does. */
#ifndef DNL_X86_FUNCTION_H
#define DNL_X86_FUNCTION_H

/* ---- Tiles ----------------------------------------------------------------------------------- */

DNL_COLD static void dnl_emit_add_partials(dnl_generator *g, const dnl_registers *tile)
{
    const dnl_layout *layout = &g->desc->layout[DNL_SLOT_PARTIAL];
    DNL_MARK(g->x, "add the sums of earlier blocks of k");
    dnl_rm corner = dnl_emit_address(g, DNL_LOADS, DNL_SLOT_PARTIAL);
    dnl_loop loop = dnl_emit_loop(g, DNL_COUNTER, DNL_ARGUMENT(partials));
    for (int i = 0; i < tile->rows * tile->vectors; i++)
        dnl_x86_vvm(g->x, dnl_sum_addition(g), tile->reg[i], tile->reg[i],
                    dnl_within(g, corner, layout, i / tile->vectors, i % tile->vectors));
    dnl_x86_ri(g->x, DNL_X_ADD_I, DNL_LOADS, g->desc->partial_step);
    dnl_emit_loop_end(g, loop);
}

DNL_COLD static void dnl_emit_tile(dnl_lowering *epilogue, int rows, int cols)
{
    dnl_generator *g = epilogue->g;
    const dnl_kernel_desc *desc = g->desc;
    dnl_registers tile = {rows, cols, (int)dnl_div_up(cols, g->lanes), {0}};
    DNL_MARK(g->x, "TILE of %d x %d%s", rows, cols, g->packing ? ", which also packs B" : "");
    dnl_give_all(g);

    if (desc->prefetch_rate > 0 && !desc->output_is_near)
        dnl_emit_prefetch_output(g, &tile);
    if (desc->method == DNL_METHOD_BROADCAST)
        dnl_emit_broadcast_tile(g, &tile);
    else if (desc->method == DNL_METHOD_DOT)
        dnl_emit_dot_tile(g, &tile);
    else if (desc->method == DNL_METHOD_TRANSPOSE)
        dnl_emit_transposed_tile(g, &tile, dnl_emit_address(g, DNL_LOADS, DNL_SLOT_A));
    else
        for (int i = 0; epilogue->has_input && i < rows * tile.vectors; i++)
            tile.reg[i] = (uint8_t)dnl_take_zero(g);
    if (desc->resumes)
        dnl_emit_add_partials(g, &tile);
    if (dnl_turns(desc))
        dnl_emit_turned_epilogue(epilogue, &tile);
    else
        dnl_emit_epilogue(epilogue, &tile);
    DNL_MARK(g->x, "on to the next tile");
}

/* ---- Loops over tiles ------------------------------------------------------------------------ */

typedef void dnl_loop_body(dnl_lowering *epilogue, int rows, int cols);

/* From left to right, `width` columns at a time. */
DNL_COLD static void dnl_emit_across(dnl_lowering *epilogue, int rows, int width,
                                     dnl_loop_body *body)
{
    dnl_x86 *x = epilogue->g->x;
    int64_t cols = epilogue->g->desc->cols, whole = cols / width * width;
    dnl_x86_ri(x, DNL_X_MOV_I, DNL_COL, 0);
    if (whole) {
        dnl_label top = dnl_x86_here(x);
        body(epilogue, rows, width);
        if (cols > width)
            dnl_x86_ri(x, DNL_X_ADD_I, DNL_COL, width);
        if (whole > width) {
            dnl_x86_ri(x, DNL_X_CMP_I, DNL_COL, whole);
            dnl_x86_jump(x, DNL_IF_LESS, top);
        }
    }
    if (cols > whole)
        body(epilogue, rows, (int)(cols - whole));
}

/* Downward, `height` rows at a time, for as long as they fit in the call's rows. */
static void dnl_emit_down(dnl_lowering *epilogue, int height, int cols, dnl_loop_body *body)
{
    dnl_x86 *x = epilogue->g->x;
    if (height > epilogue->g->desc->rows)
        return;
    dnl_label top = dnl_x86_here(x);
    dnl_label done = dnl_emit_skip_unless_rows_fit(x, height, DNL_ARGUMENT(rows));
    body(epilogue, height, cols);
    dnl_x86_ri(x, DNL_X_ADD_I, DNL_ROW, height);
    dnl_x86_jump(x, DNL_ALWAYS, top);
    dnl_x86_land(x, done);
}

static void dnl_emit_tile_row(dnl_lowering *epilogue, int rows, int nr)
{
    dnl_emit_across(epilogue, rows, nr, dnl_emit_tile);
}

/* `count` rows of tiles of one height, which end at row `end`. The first may be done already. */
DNL_COLD static void dnl_emit_known_rows(dnl_lowering *epilogue, int height, int64_t count,
                                         int64_t end, bool after_packing)
{
    dnl_x86 *x = epilogue->g->x;
    if (count == 0)
        return;
    dnl_label skip = 0;
    if (after_packing && count == 1) {
        dnl_x86_ri(x, DNL_X_CMP_I, DNL_ROW, 0);
        skip = dnl_x86_jump_ahead(x, DNL_IF_NOT_ZERO);
    }
    dnl_label top = dnl_x86_here(x);
    dnl_emit_tile_row(epilogue, height, epilogue->g->desc->nr);
    dnl_x86_ri(x, DNL_X_ADD_I, DNL_ROW, height);
    if (count > 1) {
        dnl_x86_ri(x, DNL_X_CMP_I, DNL_ROW, end);
        dnl_x86_jump(x, DNL_IF_LESS, top);
    }
    if (skip)
        dnl_x86_land(x, skip);
}

/* The first row of tiles, if the call asks it to pack B. */
DNL_COLD static void dnl_emit_packing_row(dnl_lowering *epilogue, int height)
{
    dnl_generator *g = epilogue->g;
    if (!g->desc->b_source_row)
        return;
    dnl_x86_mi(g->x, DNL_X_CMP_I, DNL_ARGUMENT(b_source), 0);
    dnl_label packed = dnl_x86_jump_ahead(g->x, DNL_IF_ZERO);
    g->packing = true;
    dnl_emit_tile_row(epilogue, height, g->desc->nr);
    g->packing = false;
    dnl_x86_ri(g->x, DNL_X_ADD_I, DNL_ROW, height);
    dnl_x86_land(g->x, packed);
}

DNL_COLD static void dnl_emit_product_rows(dnl_lowering *epilogue)
{
    const dnl_kernel_desc *desc = epilogue->g->desc;
    if (desc->row_counts == DNL_ROWS_EXACT) {
        /* Two heights that differ by one leave no thin tail: 37 rows are 2 x 6 + 5 x 5. */
        int64_t tiles = dnl_div_up(desc->rows, desc->mr);
        int height = (int)dnl_div_up(desc->rows, tiles);
        int64_t lower = tiles * height - desc->rows;
        dnl_emit_packing_row(epilogue, height);
        dnl_emit_known_rows(epilogue, height, tiles - lower, (tiles - lower) * height,
                            desc->b_source_row);
        dnl_emit_known_rows(epilogue, height - 1, lower, desc->rows, false);
        return;
    }
    dnl_emit_packing_row(epilogue, desc->mr);
    for (int height = desc->mr; height > 0; height--)
        if (height == desc->mr || height == desc->rows % desc->mr ||
            desc->row_counts == DNL_ROWS_ANY)
            dnl_emit_down(epilogue, height, desc->nr, dnl_emit_tile_row);
}

/* Tiles of the given heights, tallest first, and then single rows. */
DNL_COLD static void dnl_emit_heights(dnl_lowering *epilogue, int tall, int low, int cols,
                                      dnl_loop_body *body)
{
    const dnl_kernel_desc *desc = epilogue->g->desc;
    int heights[] = {tall, low, 1};
    int64_t left = desc->rows; /* the most that there may be */
    for (int i = 0; i < DNL_COUNT(heights); i++) {
        if (heights[i] > left)
            continue;
        dnl_emit_down(epilogue, heights[i], cols, body);
        left = desc->row_counts == DNL_ROWS_EXACT ? left % heights[i] : heights[i] - 1;
    }
}

/* A map's tile has enough vectors to overlap their latencies, and to share a long program's
 * constants. A short program on long rows waits only for memory, which streams faster through a
 * wide loop whose loads and stores alternate. */
DNL_COLD static void dnl_emit_map(dnl_lowering *epilogue)
{
    enum { SHORT_PROGRAM = 4, LONG_PROGRAM = 30 }; /* instructions */
    enum { LONG_ROW = 1024, WIDE_LOOP = 16 };
    const dnl_generator *g = epilogue->g;
    bool is_short = epilogue->instructions <= SHORT_PROGRAM;
    int vectors = is_short ? DNL_MAX_SPOTS / 2 : DNL_MAX_SPOTS;
    if (is_short && !epilogue->has_input && g->desc->cols >= LONG_ROW) {
        vectors = WIDE_LOOP;
        epilogue->at_once = 2;
    }
    int registers = dnl_is_avx512(g) ? 32 : 16;
    int room = (registers - DNL_STEP_REGISTERS - 1) / epilogue->live;
    if (epilogue->instructions > LONG_PROGRAM) /* so that it is written out only once */
        vectors = (int)dnl_min(vectors, dnl_max(room, 1));
    int height = (int)dnl_max(vectors / dnl_div_up(g->desc->cols, g->lanes), 1);
    dnl_emit_heights(epilogue, height, height, vectors * g->lanes, dnl_emit_tile_row);
}

/* Whether running the program twice on an element does no harm. It might read what it wrote,
 * through dst or an operand that is dst too. */
static bool dnl_may_repeat(const dnl_kernel_desc *desc)
{
    const dnl_layout *dst = &desc->layout[DNL_SLOT_DST];
    for (int i = 0; i < desc->program->count; i++) {
        const dnl_step *step = &desc->program->steps[i];
        if (step->op == DNL_LANE_LOAD && desc->layout[step->slot].row == dst->row)
            return false;
    }
    return true;
}

/* A transposition goes down the columns, which is the way that its source runs. Single rows are
 * slow to gather, so where it can it ends with four that overlap those before. */
DNL_COLD static void dnl_emit_transposed_column(dnl_lowering *epilogue, int rows, int cols)
{
    enum { LOW = 4 };
    dnl_x86 *x = epilogue->g->x;
    const dnl_kernel_desc *desc = epilogue->g->desc;
    bool exact = desc->row_counts == DNL_ROWS_EXACT;
    dnl_x86_ri(x, DNL_X_MOV_I, DNL_ROW, 0);
    if (dnl_reads_woven(epilogue->g)) {
        dnl_emit_tail_mask(epilogue->g, DNL_MASK_K, desc->rows * cols);
        dnl_emit_tile(epilogue, (int)desc->rows, cols);
        return;
    }
    if (desc->rows < LOW || (exact && desc->rows % LOW == 0) || !dnl_may_repeat(desc)) {
        dnl_emit_heights(epilogue, rows, LOW, cols, dnl_emit_tile);
        return;
    }
    dnl_emit_down(epilogue, rows, cols, dnl_emit_tile);
    dnl_label again = dnl_x86_here(x);
    dnl_emit_down(epilogue, LOW, cols, dnl_emit_tile);
    dnl_x86_ri(x, DNL_X_CMP_I, DNL_ROW, 0);
    dnl_label too_few = dnl_x86_jump_ahead(x, DNL_IF_ZERO);
    dnl_x86_rm(x, DNL_X_CMP, DNL_ROW, DNL_ARGUMENT(rows));
    dnl_label done = dnl_x86_jump_ahead(x, DNL_IF_ZERO);
    dnl_x86_rm(x, DNL_X_MOV, DNL_ROW, DNL_ARGUMENT(rows));
    dnl_x86_ri(x, DNL_X_SUB_I, DNL_ROW, LOW);
    dnl_x86_jump(x, DNL_ALWAYS, again);
    dnl_x86_land(x, too_few);
    if (!exact)
        dnl_emit_down(epilogue, 1, cols, dnl_emit_tile);
    dnl_x86_land(x, done);
}

/* Returns where the function starts. */
DNL_COLD static dnl_label dnl_emit_kernel(dnl_x86 *x, const dnl_kernel_desc *desc,
                                          dnl_convention convention)
{
    dnl_generator g = {x, desc, x->width / 4, 0, false};
    dnl_lowering epilogue;
    dnl_prepare_lowering(&epilogue, &g, desc->program);

    dnl_label start = dnl_emit_entry(&g, convention, dnl_turns(desc) ? DNL_TURNING_BYTES : 0);
    dnl_emit_tail_mask(&g, DNL_MASK_COLS, desc->cols);
    if (desc->method == DNL_METHOD_DOT)
        dnl_emit_dot_mask(&g);
    if (desc->prefetch_rate > 0)
        dnl_emit_prefetch_start(&g);
    dnl_x86_ri(x, DNL_X_MOV_I, DNL_ROW, 0);
    if (desc->method == DNL_METHOD_MAP)
        dnl_emit_map(&epilogue);
    else if (desc->method == DNL_METHOD_TRANSPOSE)
        dnl_emit_across(&epilogue, g.lanes, g.lanes, dnl_emit_transposed_column);
    else
        dnl_emit_product_rows(&epilogue);
    dnl_emit_exit(&g, convention);
    return start;
}

#endif

/* ================================================================================================
 * src/x86/tiling.h
 * ============================================================================================= */

/* Chooses a product's format and register tile, by estimating the cycles of each candidate. */
#ifndef DNL_X86_TILING_H
#define DNL_X86_TILING_H

/* The core that the estimates assume. Recent cores from both makers are close to it. */
static const double dnl_multiplies_a_cycle = 2, dnl_multiply_latency = 4;
static const double dnl_l2_bytes_a_cycle = 40;
/* How much slower several rows come from it, and how much if A's are passing through L1 as well. */
static const double dnl_crowded_streams = 1.25, dnl_crossing_streams = 1.45;
static const double dnl_tile_overhead = 12; /* cycles to start a tile and leave its k loop */

/* The rest of it is for the other factor. */
static inline bool dnl_stays_in_l1(const dnl_cpu *cpu, double bytes)
{
    return bytes <= 0.75 * (double)cpu->l1_bytes;
}

static inline double dnl_load_cycles(const dnl_backend *backend)
{
    const double narrow_load = 0.55;
    return backend->lanes == 16 ? backend->cpu->speeds.wide_load : narrow_load;
}

enum {
    DNL_MAX_TILE_ROWS = 16,
    DNL_MAX_VARYING_TILE_ROWS = 8, /* with any number of rows, every lower height needs code */
    DNL_MAX_TILE_VECTORS = 8,
    /* Up to here, widening B in the kernel costs less than reading it at full width. */
    DNL_MAX_ROWS_FOR_NARROW_B = 12
};

static int dnl_vector_registers(const dnl_backend *backend)
{
    return backend->lanes == 16 ? 32 : 16;
}

DNL_COLD static dnl_format dnl_vector_format(const dnl_backend *backend, const dnl_product *p)
{
    unsigned features = backend->cpu->features;
    bool avx512 = backend->lanes == 16;
    dnl_format format = {DNL_F32, DNL_F32, 1};

    if (dnl_sums_integers(p)) {
        bool vnni = features & (avx512 ? DNL_CPU_AVX512_VNNI : DNL_CPU_AVX_VNNI) &&
                    (p->a != p->b || p->may_shift);
        format.a = !vnni ? DNL_S16 : p->b == DNL_S8 ? DNL_U8 : DNL_S8;
        format.b = p->b;
        format.group = vnni ? 4 : 2;
        return format;
    }

    bool few_rows = p->m <= DNL_MAX_ROWS_FOR_NARROW_B;
    bool compressed = (few_rows && dnl_type_size(p->b) == 1) || p->ungrouped;
    if (avx512 && features & DNL_CPU_AVX512_BF16 && dnl_suits_bf16(p) && !compressed) {
        format.a = format.b = DNL_BF16;
        format.group = 2;
    } else if (few_rows) {
        format.b = p->b;
    }
    return format;
}

/* One step of a tile of rows x vectors multiplies, which loads rows + vectors operands. */
DNL_COLD static double dnl_step_cycles(const dnl_backend *backend, const dnl_product *p,
                                       const dnl_tile *tile, int rows, int vectors)
{
    enum { MANY_ROWS = 40 };
    int group_bytes = tile->format.group * dnl_type_size(tile->format.b);
    double b_bytes = (double)p->k * (double)p->n * dnl_type_size(tile->format.b);
    double step = dnl_step_instructions(tile->format, rows, vectors) / dnl_multiplies_a_cycle;
    step = dnl_larger(step, (rows + vectors) * dnl_load_cycles(backend));
    step = dnl_larger(step, dnl_multiply_latency / tile->chains);
    bool b_in_l1 = dnl_stays_in_l1(backend->cpu, b_bytes);
    double streams = p->method != DNL_METHOD_DOT ? 1
                     : p->m > MANY_ROWS          ? dnl_crossing_streams
                                                 : dnl_crowded_streams;
    if (p->method == DNL_METHOD_DOT) /* a short line fills only part of its vector */
        streams *= dnl_smaller(1, (double)p->k / (tile->format.group * backend->lanes));
    if (!b_in_l1)
        step = dnl_larger(step,
                          streams * vectors * backend->lanes * group_bytes / dnl_l2_bytes_a_cycle);
    /* Loads are never quite free, least of all from L2, so squarer tiles win ties. */
    const double load = 0.09, load_in_multiply = 0.03, load_from_l2 = 0.14, step_in_l2 = 0.1;
    step += (vectors > 1 ? load : load_in_multiply) * rows;
    if (b_in_l1)
        return step + load * vectors;
    /* A few rows of tiles must either come back for a live B's scattered rows, or pack them. */
    const double scattered = 0.2;
    bool comes_back = p->b_in_rows && p->m > tile->mr && p->m <= MANY_ROWS;
    return step + step_in_l2 + (load_from_l2 + (comes_back ? scattered : 0)) * vectors;
}

/* The cycles to transpose one vector's width of a tile. */
static double dnl_turning_cycles(const dnl_backend *backend, const dnl_product *p, int rows)
{
    double shuffle = backend->cpu->speeds.shuffle;
    return p->woven ? 6 + rows * (1 + 7 * shuffle) : backend->lanes * (1 + 3 * shuffle);
}

static double dnl_broadcast_tile_cycles(const dnl_backend *backend, const dnl_product *p,
                                        const dnl_tile *tile, int rows, int vectors)
{
    if (rows == 0 || vectors == 0)
        return 0;
    double cycles = (double)dnl_div_up(p->k, tile->format.group) *
                        dnl_step_cycles(backend, p, tile, rows, vectors) +
                    dnl_tile_overhead + rows * vectors * (tile->chains - 0.75);
    return cycles + (p->turned ? vectors * dnl_turning_cycles(backend, p, rows) : 0);
}

DNL_COLD static double dnl_broadcast_cycles(const dnl_backend *backend, const dnl_product *p,
                                            const dnl_tile *tile)
{
    int64_t row_tiles = dnl_div_up(p->m, tile->mr), tall = p->m % row_tiles, wide = p->n / tile->nr;
    int low = (int)(p->m / row_tiles), vectors = tile->nr / backend->lanes;
    int tail = (int)dnl_div_up(p->n % tile->nr, backend->lanes);
    double cycles = 0;
    for (int rows = low; rows <= low + (tall > 0); rows++)
        cycles += (double)(rows == low ? row_tiles - tall : tall) *
                  ((double)wide * dnl_broadcast_tile_cycles(backend, p, tile, rows, vectors) +
                   dnl_broadcast_tile_cycles(backend, p, tile, rows, tail));
    return cycles;
}

/* Tries each width, with as many rows as then fit in the registers. */
DNL_COLD static void dnl_choose_broadcast_tile(const dnl_backend *backend, const dnl_product *p,
                                               dnl_tile *best)
{
    int registers = dnl_vector_registers(backend);
    int64_t widest = dnl_min(DNL_MAX_TILE_VECTORS, dnl_div_up(p->n, backend->lanes));
    best->seeds = true;
    dnl_tile tile = *best;
    double least = 0;
    tile.mr = (int)dnl_min(p->m, p->any_rows ? DNL_MAX_VARYING_TILE_ROWS : DNL_MAX_TILE_ROWS);
    if (p->turned)
        tile.mr = (int)dnl_min(tile.mr, backend->lanes);
    if (p->most_rows)
        tile.mr = (int)dnl_min(tile.mr, p->most_rows);

    for (int vectors = 1; vectors <= widest; vectors++) {
        while (dnl_broadcast_registers(tile.format, tile.mr, vectors, 1) > registers)
            tile.mr--;
        if (p->woven && tile.mr < p->m)
            break;
        tile.nr = vectors * backend->lanes;
        tile.chains = dnl_broadcast_chains(tile.format, registers, tile.mr, vectors, p->k);
        tile.cycles = dnl_broadcast_cycles(backend, p, &tile);
        tile.packs_b = !dnl_widens_b(tile.format) &&
                       tile.mr * vectors * tile.chains +
                               dnl_interleave_registers(tile.format.group, vectors) <=
                           registers;
        double cycles = tile.cycles;
        if (p->b_in_rows && !tile.packs_b && tile.format.group > 1)
            cycles += (double)p->k * (double)p->n / backend->lanes; /* for a pass of its own */
        if (vectors == 1 || cycles < least) {
            least = cycles;
            *best = tile;
        }
    }
}

DNL_COLD static void dnl_choose_dot_tile(const dnl_backend *backend, const dnl_product *p,
                                         dnl_tile *tile)
{
    int registers = dnl_vector_registers(backend);
    int64_t cols = dnl_min(p->n, backend->lanes);
    int64_t steps = dnl_div_up(p->k, (int64_t)tile->format.group * backend->lanes);
    tile->nr = backend->lanes;
    tile->mr = (int)dnl_min(p->m, DNL_MAX_DOT_ROWS);
    while (dnl_dot_registers(tile->format, backend->lanes, tile->mr, cols, 1) > registers)
        tile->mr--;
    int64_t together = dnl_min(cols, dnl_dot_cols(backend->lanes, tile->mr));
    tile->chains = 1;
    while (tile->mr * together * tile->chains < DNL_MAX_DOT_CHAINS &&
           steps >= (int64_t)8 * tile->chains &&
           dnl_dot_registers(tile->format, backend->lanes, tile->mr, cols, 2 * tile->chains) <=
               registers)
        tile->chains *= 2;

    /* A column costs a merge: two shuffles, and an addition that waits for them. */
    const double merge = 2.5 * backend->cpu->speeds.shuffle, start_and_stop = 6, last_merges = 14;
    double walks = (double)dnl_div_up(p->m, tile->mr) * (double)p->n / (double)together;
    int64_t tail = p->n % backend->lanes, row_merges = p->n / backend->lanes * (backend->lanes - 1);
    for (int span = 2; span <= backend->lanes; span *= 2)
        row_merges += dnl_div_up(tail, span);
    double merges = (double)p->m * (double)row_merges;
    tile->cycles =
        walks * ((double)steps * dnl_step_cycles(backend, p, tile, tile->mr, (int)together) +
                 start_and_stop) +
        merges * merge + last_merges;
    /* Unlike a broadcast, it reads A by whole vectors, which may come from L2 too. */
    double a_bytes = (double)p->m * (double)p->k * dnl_type_size(tile->format.a);
    if (!dnl_stays_in_l1(backend->cpu, a_bytes))
        tile->cycles =
            dnl_larger(tile->cycles, 1.25 * dnl_crowded_streams * a_bytes / dnl_l2_bytes_a_cycle +
                                         merges * merge);
}

static bool dnl_choose_vector_tile(const dnl_backend *backend, const dnl_product *p, dnl_tile *tile)
{
    tile->format = dnl_vector_format(backend, p);
    if (p->method == DNL_METHOD_BROADCAST)
        dnl_choose_broadcast_tile(backend, p, tile);
    else if (p->method == DNL_METHOD_DOT)
        dnl_choose_dot_tile(backend, p, tile);
    else
        return false;
    return true;
}

#endif

/* ================================================================================================
 * src/x86/amx.h
 * ============================================================================================= */

/* The BRGEMM on AMX: eight tile registers of up to 16 rows by 64 bytes, and a multiply that adds
 * the product of two of them to a third. A block of dst is two tiles by two, so that a step along k
 * does four multiplies for four loads:
 *
 *                  [ b0  | b1  ]      a row of B's tile holds one group of k for 16 columns
 *       [ a0 ]     [ s00 | s01 ]
 *       [ a1 ]     [ s10 | s11 ]
 *
 * A tile's shape is not in the instructions but in a configuration, which is slow to load and
 * clears the sums. So a call loads one, and no tail gets its own: k is padded to whole steps, B to
 * whole tiles, and a last tile of rows that would pass the end of A moves up over rows that are
 * already done.
 *
 * Vector instructions cannot read a tile, so a block's sums go to the stack. There they are
 * pending, and each step of the next block runs the epilogue on a few rows of them, in the shadow
 * of its multiplies. */
#ifndef DNL_X86_AMX_H
#define DNL_X86_AMX_H

enum {
    DNL_AMX_ROWS = 16,
    DNL_AMX_COLS = 16,
    DNL_AMX_ROW_BYTES = 64,
    DNL_SUMS_ROW = 2 * DNL_AMX_ROW_BYTES, /* the stride of the pending sums */
    DNL_ROWS_A_PASS = 2,                  /* of the epilogue, to have four vectors in flight */
    DNL_LARGEST_B_IN_L1 = 24 << 10        /* half of that cache, leaving the rest to A */
};

/* Tile registers. The sums of tile (i, j) are in DNL_TMM_SUMS + 2 * i + j. */
enum { DNL_TMM_SUMS = 0, DNL_TMM_A = 4, DNL_TMM_B = 6, DNL_TMM_COUNT = 8 };

/* The rest of the stack frame. */
enum {
    /* The rows from DNL_ROW to the block's last tile, and the same as bytes of A. */
    DNL_FRAME_LAST_TILE = DNL_FRAME_BYTES,
    DNL_FRAME_LAST_TILE_A = DNL_FRAME_LAST_TILE + 8,
    /* What is left of the pending block: its rows, its first column, and its next row of sums. */
    DNL_FRAME_PENDING_ROW = DNL_FRAME_LAST_TILE_A + 8,
    DNL_FRAME_PENDING_END = DNL_FRAME_PENDING_ROW + 8,
    DNL_FRAME_PENDING_COL = DNL_FRAME_PENDING_END + 8,
    DNL_FRAME_PENDING_SUMS = DNL_FRAME_PENDING_COL + 8,
    /* A tile that has moved up may start above its block, so there is room before the sums. */
    DNL_FRAME_SUMS = DNL_FRAME_BYTES + DNL_CACHE_LINE + DNL_AMX_ROWS * DNL_SUMS_ROW,
    DNL_AMX_FRAME_BYTES = DNL_FRAME_SUMS + 2 * DNL_AMX_ROWS * DNL_SUMS_ROW
};

typedef struct dnl_amx {
    dnl_generator *g;
    int height;         /* of a tile, unless a call brings fewer rows than that */
    int down, across;   /* the tiles in the block being written: 1 or 2 each way */
    dnl_label finisher; /* the subroutine that runs the epilogue */
} dnl_amx;

/* reg = min(reg, limit) */
DNL_COLD static void dnl_emit_min(dnl_x86 *x, int reg, dnl_rm limit)
{
    dnl_x86_rm(x, DNL_X_CMP, reg, limit);
    dnl_x86_rm(x, DNL_X_CMOVG, reg, limit);
}

/* ---- Configuration --------------------------------------------------------------------------- */

/* What ldtilecfg reads. */
typedef struct dnl_tile_config {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} dnl_tile_config;

static dnl_tile_config dnl_tile_config_for(const dnl_kernel_desc *desc, int height)
{
    int groups = desc->granule / desc->format.group;
    dnl_tile_config config;
    DNL_CLEAR(config);
    config.palette = 1;
    for (int tile = 0; tile < DNL_TMM_COUNT; tile++) {
        bool is_b = tile >= DNL_TMM_B, is_a = tile >= DNL_TMM_A && !is_b;
        config.rows[tile] = (uint8_t)(is_b ? groups : height);
        config.row_bytes[tile] = (uint16_t)(is_a ? 4 * groups : (int)DNL_AMX_ROW_BYTES);
    }
    return config;
}

/* This also makes the sums zero. */
DNL_COLD static void dnl_emit_configure(const dnl_amx *amx)
{
    dnl_x86 *x = amx->g->x;
    const dnl_kernel_desc *desc = amx->g->desc;
    dnl_tile_config configs[DNL_AMX_ROWS];
    DNL_MARK(x, "configure the tiles");
    if (desc->row_counts == DNL_ROWS_EXACT) {
        configs[0] = dnl_tile_config_for(desc, amx->height);
        dnl_x86_tm(x, DNL_LDTILECFG, 0, dnl_x86_constant(x, configs, sizeof configs[0]));
        return;
    }
    /* A call with too few rows for a whole tile picks a lower one. */
    for (int i = 0; i < DNL_AMX_ROWS; i++)
        configs[i] = dnl_tile_config_for(desc, i + 1);
    dnl_x86_ri(x, DNL_X_MOV_I, DNL_TEMP, amx->height);
    dnl_emit_min(x, DNL_TEMP, DNL_ARGUMENT(rows));
    dnl_x86_rmi(x, DNL_X_IMUL_I, DNL_TEMP, dnl_reg(DNL_TEMP), sizeof configs[0]);
    dnl_x86_rm(x, DNL_X_LEA, DNL_LOADS, dnl_x86_constant(x, configs, sizeof configs));
    dnl_x86_tm(x, DNL_LDTILECFG, 0,
               dnl_indexed(DNL_LOADS, DNL_TEMP, 0, -(int64_t)sizeof configs[0]));
}

/* ---- The epilogue ---------------------------------------------------------------------------- */

/* Within the finisher: the next row of sums, and the row to stop at. */
enum { DNL_SUMS = DNL_A, DNL_STOP = DNL_B };

/* The next block lies to the right. Asking for its lines from here spreads the requests out. */
DNL_COLD static void dnl_emit_prefetch_next_block(dnl_generator *g, const dnl_registers *tile)
{
    dnl_x86_ri(g->x, DNL_X_ADD_I, DNL_COL, g->desc->nr);
    dnl_emit_prefetch_output(g, tile);
    dnl_x86_ri(g->x, DNL_X_SUB_I, DNL_COL, g->desc->nr);
}

/* Finishes `rows` rows at a time, for as long as they fit before DNL_STOP. */
DNL_COLD static void dnl_emit_finish_rows(dnl_lowering *epilogue, int rows, int cols)
{
    dnl_generator *g = epilogue->g;
    dnl_x86 *x = g->x;
    dnl_registers tile = {rows, cols, (int)dnl_div_up(cols, g->lanes), {0}};
    dnl_label top = dnl_x86_here(x);
    dnl_label done = dnl_emit_skip_unless_rows_fit(x, rows, dnl_reg(DNL_STOP));

    DNL_MARK(x, "load pending sums");
    dnl_give_all(g);
    for (int i = 0; i < rows * tile.vectors; i++) {
        int offset = i / tile.vectors * DNL_SUMS_ROW + i % tile.vectors * DNL_AMX_ROW_BYTES;
        tile.reg[i] = (uint8_t)dnl_take(g);
        dnl_x86_vm(x, DNL_VMOVUPS, tile.reg[i], dnl_mem(DNL_SUMS, offset));
    }
    if (g->desc->resumes)
        dnl_emit_add_partials(g, &tile);
    dnl_emit_program_rows(epilogue, &tile, rows, NULL);
    if (g->desc->prefetch_rate > 0 && cols == g->desc->nr)
        dnl_emit_prefetch_next_block(g, &tile);

    DNL_MARK(x, "on to the next pending rows");
    dnl_x86_ri(x, DNL_X_ADD_I, DNL_SUMS, (int64_t)rows * DNL_SUMS_ROW);
    dnl_x86_ri(x, DNL_X_ADD_I, DNL_ROW, rows);
    dnl_x86_jump(x, DNL_ALWAYS, top);
    dnl_x86_land(x, done);
}

/* The same for all the rows, if the pending block is one of those with `cols` columns. */
DNL_COLD static void dnl_emit_finish_block(dnl_lowering *epilogue, int cols, bool is_tail)
{
    dnl_x86 *x = epilogue->g->x;
    const dnl_kernel_desc *desc = epilogue->g->desc;
    dnl_x86_ri(x, DNL_X_CMP_I, DNL_COL, desc->cols / desc->nr * desc->nr);
    dnl_label other = dnl_x86_jump_ahead(x, is_tail ? DNL_IF_NOT_ZERO : DNL_IF_ZERO);
    if (desc->rows >= DNL_ROWS_A_PASS)
        dnl_emit_finish_rows(epilogue, DNL_ROWS_A_PASS, cols);
    if (desc->row_counts != DNL_ROWS_EXACT || desc->rows % DNL_ROWS_A_PASS)
        dnl_emit_finish_rows(epilogue, 1, cols);
    dnl_x86_land(x, other);
}

/* The subroutine that finishes the pending rows before the one in DNL_TEMP. Every loop calls it, so
 * the epilogue is written once, and it keeps their registers. */
DNL_COLD static dnl_label dnl_emit_finisher(dnl_generator *g)
{
    static const int kept[] = {DNL_ROW, DNL_COL, DNL_A, DNL_B, DNL_COUNTER, DNL_TERMS, DNL_PAIR};
    const int pushed = 8 * (1 + DNL_COUNT(kept)); /* with the return address */
    const dnl_kernel_desc *desc = g->desc;
    dnl_x86 *x = g->x;
    dnl_lowering epilogue;
    dnl_prepare_lowering(&epilogue, g, desc->program);

    dnl_label start = dnl_x86_here(x);
    DNL_MARK(x, "FINISHER: a subroutine that runs the epilogue on pending rows");
    for (int i = 0; i < DNL_COUNT(kept); i++)
        dnl_x86_m(x, DNL_X_PUSH, dnl_reg(kept[i]));
    dnl_x86_rm(x, DNL_X_MOV, DNL_STOP, dnl_reg(DNL_TEMP));
    dnl_emit_min(x, DNL_STOP, dnl_local(pushed + DNL_FRAME_PENDING_END));
    dnl_x86_rm(x, DNL_X_MOV, DNL_ROW, dnl_local(pushed + DNL_FRAME_PENDING_ROW));
    dnl_x86_rm(x, DNL_X_MOV, DNL_COL, dnl_local(pushed + DNL_FRAME_PENDING_COL));
    dnl_x86_rm(x, DNL_X_MOV, DNL_SUMS, dnl_local(pushed + DNL_FRAME_PENDING_SUMS));

    if (desc->cols >= desc->nr)
        dnl_emit_finish_block(&epilogue, desc->nr, false);
    if (desc->cols % desc->nr)
        dnl_emit_finish_block(&epilogue, (int)(desc->cols % desc->nr), true);

    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(pushed + DNL_FRAME_PENDING_ROW), DNL_ROW);
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(pushed + DNL_FRAME_PENDING_SUMS), DNL_SUMS);
    for (int i = DNL_COUNT(kept) - 1; i >= 0; i--)
        dnl_x86_m(x, DNL_X_POP, dnl_reg(kept[i]));
    dnl_x86_bare(x, DNL_X_RET);
    return start;
}

/* Finishes one of `parts` equal shares of a block, if any of it is still pending. */
DNL_COLD static void dnl_emit_finish_share(const dnl_amx *amx, int64_t parts)
{
    dnl_x86 *x = amx->g->x;
    int64_t rows = dnl_round_up(dnl_div_up(2 * (int64_t)amx->height, parts), DNL_ROWS_A_PASS);
    DNL_MARK(x, "finish up to %d pending rows", (int)rows);
    dnl_x86_rm(x, DNL_X_MOV, DNL_TEMP, dnl_local(DNL_FRAME_PENDING_ROW));
    dnl_x86_rm(x, DNL_X_CMP, DNL_TEMP, dnl_local(DNL_FRAME_PENDING_END));
    dnl_label none = dnl_x86_jump_ahead(x, DNL_IF_ZERO);
    dnl_x86_ri(x, DNL_X_ADD_I, DNL_TEMP, rows);
    dnl_x86_call(x, amx->finisher);
    dnl_x86_land(x, none);
}

/* ---- Blocks ---------------------------------------------------------------------------------- */

static dnl_vector_op dnl_tile_multiply(dnl_format format)
{
    if (format.a == DNL_S8)
        return format.b == DNL_S8 ? DNL_TDPBSSD : DNL_TDPBSUD;
    if (format.a == DNL_U8)
        return format.b == DNL_S8 ? DNL_TDPBUSD : DNL_TDPBUUD;
    return format.a == DNL_F16 ? DNL_TDPFP16PS : DNL_TDPBF16PS;
}

/* A tile's address is that of its first row, with the stride as the index. */
DNL_COLD static void dnl_emit_tile_move(dnl_x86 *x, dnl_vector_op op, int tile, dnl_rm at,
                                        int64_t stride)
{
    dnl_x86_ri(x, DNL_X_MOV_I, DNL_TEMP, stride);
    dnl_x86_tm(x, op, tile, dnl_indexed(at.base, DNL_TEMP, 0, at.offset));
}

/* One step along k. Tiles are not renamed, so a load waits for the last multiply that read its
 * register. Each therefore comes as late as it can, and runs behind the multiply before it. */
DNL_COLD static void dnl_emit_amx_step(dnl_generator *g, const void *state, int step)
{
    const dnl_amx *amx = (const dnl_amx *)state;
    const dnl_kernel_desc *desc = g->desc;
    const dnl_layout *a = &desc->layout[DNL_SLOT_A], *b = &desc->layout[DNL_SLOT_B];
    dnl_x86 *x = g->x;
    int64_t k = (int64_t)step * desc->granule / desc->format.group;
    /* A comes back for every block of the row. The hint keeps a large B from pushing it out. */
    bool streams = desc->k * desc->cols * dnl_type_size(desc->format.b) > DNL_LARGEST_B_IN_L1;

    for (int i = 0; i < amx->down; i++) {
        bool last = i == amx->down - 1;
        if (last)
            dnl_x86_rm(x, DNL_X_ADD, DNL_A, dnl_local(DNL_FRAME_LAST_TILE_A));
        dnl_emit_tile_move(x, DNL_TILELOADD, DNL_TMM_A + i, dnl_mem(DNL_A, k * a->col), a->row);
        if (last)
            dnl_x86_rm(x, DNL_X_SUB, DNL_A, dnl_local(DNL_FRAME_LAST_TILE_A));

        for (int j = 0; j < amx->across; j++) {
            if (i == 0)
                dnl_emit_tile_move(x, streams ? DNL_TILELOADDT1 : DNL_TILELOADD, DNL_TMM_B + j,
                                   dnl_within(g, dnl_mem(DNL_B, 0), b, (int)k, j), b->row);
            dnl_x86_ttt(x, dnl_tile_multiply(desc->format), DNL_TMM_SUMS + 2 * i + j, DNL_TMM_A + i,
                        DNL_TMM_B + j);
        }
    }
    dnl_emit_finish_share(amx, desc->k / desc->granule);
}

/* Makes the block the pending one, and clears its tiles for the next. Where two tiles overlap, they
 * store the same sums. */
DNL_COLD static void dnl_emit_hand_over(const dnl_amx *amx)
{
    dnl_x86 *x = amx->g->x;
    DNL_MARK(x, "store the sums, which are now pending");
    dnl_x86_rm(x, DNL_X_LEA, DNL_STORES, dnl_local(DNL_FRAME_SUMS));
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(DNL_FRAME_PENDING_SUMS), DNL_STORES);
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(DNL_FRAME_PENDING_COL), DNL_COL);
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(DNL_FRAME_PENDING_ROW), DNL_ROW);
    dnl_x86_rm(x, DNL_X_LEA, DNL_TEMP, dnl_mem(DNL_ROW, 2 * (int64_t)amx->height));
    dnl_emit_min(x, DNL_TEMP, DNL_ARGUMENT(rows));
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(DNL_FRAME_PENDING_END), DNL_TEMP);

    for (int i = 0; i < amx->down; i++) {
        if (i == amx->down - 1) {
            dnl_x86_rmi(x, DNL_X_IMUL_I, DNL_TEMP, dnl_local(DNL_FRAME_LAST_TILE), DNL_SUMS_ROW);
            dnl_x86_rm(x, DNL_X_ADD, DNL_STORES, dnl_reg(DNL_TEMP));
        }
        for (int j = 0; j < amx->across; j++) {
            int tile = DNL_TMM_SUMS + 2 * i + j;
            dnl_emit_tile_move(x, DNL_TILESTORED_TO, tile,
                               dnl_mem(DNL_STORES, (int64_t)j * DNL_AMX_ROW_BYTES), DNL_SUMS_ROW);
            dnl_x86_t(x, DNL_TILEZERO, tile);
        }
    }
}

DNL_COLD static void dnl_emit_amx_block(dnl_amx *amx, int64_t cols)
{
    const dnl_kernel_desc *desc = amx->g->desc;
    int groups = desc->granule / desc->format.group;
    amx->across = (int)dnl_div_up(cols, DNL_AMX_COLS);
    dnl_walk walk = {desc->k / desc->granule,
                     groups * desc->layout[DNL_SLOT_A].col,
                     groups * desc->layout[DNL_SLOT_B].row,
                     amx->down * amx->across * amx->height * groups, /* as if by vectors */
                     amx->across,
                     1,
                     dnl_emit_amx_step,
                     amx};
    DNL_MARK(amx->g->x, "BLOCK of %d x %d tiles", amx->down, amx->across);
    dnl_emit_terms(amx->g, &walk);
    if (desc->batch != DNL_BATCH_SINGLE) /* with no terms, no step has taken its share */
        dnl_emit_finish_share(amx, 1);
    dnl_emit_hand_over(amx);
    DNL_MARK(amx->g->x, "on to the next block");
}

/* Finds the block's last tile: at its usual place, or higher if the call's rows end before it does,
 * but never above the first row of all. */
DNL_COLD static void dnl_emit_place_last_tile(const dnl_amx *amx)
{
    dnl_x86 *x = amx->g->x;
    dnl_x86_rm(x, DNL_X_MOV, DNL_LOADS, DNL_ARGUMENT(rows));
    dnl_x86_ri(x, DNL_X_MOV_I, DNL_TEMP, 0);
    dnl_x86_ri(x, DNL_X_SUB_I, DNL_LOADS, amx->height);
    dnl_x86_rm(x, DNL_X_CMOVL, DNL_LOADS, dnl_reg(DNL_TEMP));
    dnl_x86_rm(x, DNL_X_SUB, DNL_LOADS, dnl_reg(DNL_ROW));
    dnl_x86_ri(x, DNL_X_MOV_I, DNL_TEMP, (int64_t)(amx->down - 1) * amx->height);
    dnl_emit_min(x, DNL_TEMP, dnl_reg(DNL_LOADS));
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(DNL_FRAME_LAST_TILE), DNL_TEMP);
    dnl_x86_rmi(x, DNL_X_IMUL_I, DNL_TEMP, dnl_reg(DNL_TEMP), amx->g->desc->layout[DNL_SLOT_A].row);
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(DNL_FRAME_LAST_TILE_A), DNL_TEMP);
}

/* Rows of blocks that are `down` tiles high, for as long as the last of those has a row to do. */
DNL_COLD static void dnl_emit_amx_rows(dnl_amx *amx, int down)
{
    dnl_x86 *x = amx->g->x;
    const dnl_kernel_desc *desc = amx->g->desc;
    int64_t whole = desc->cols / desc->nr * desc->nr;
    amx->down = down;

    dnl_label top = dnl_x86_here(x);
    dnl_label done =
        dnl_emit_skip_unless_rows_fit(x, (down - 1) * amx->height + 1, DNL_ARGUMENT(rows));
    dnl_emit_place_last_tile(amx);

    dnl_x86_ri(x, DNL_X_MOV_I, DNL_COL, 0);
    if (whole) {
        dnl_label next = dnl_x86_here(x);
        dnl_emit_amx_block(amx, desc->nr);
        dnl_x86_ri(x, DNL_X_ADD_I, DNL_COL, desc->nr);
        dnl_x86_ri(x, DNL_X_CMP_I, DNL_COL, whole);
        dnl_x86_jump(x, DNL_IF_LESS, next);
    }
    if (desc->cols > whole)
        dnl_emit_amx_block(amx, desc->cols - whole);

    dnl_x86_ri(x, DNL_X_ADD_I, DNL_ROW, (int64_t)down * amx->height);
    dnl_x86_jump(x, DNL_ALWAYS, top);
    dnl_x86_land(x, done);
}

/* Returns where the function starts. k must not be 0. */
DNL_COLD static dnl_label dnl_emit_amx_kernel(dnl_x86 *x, const dnl_kernel_desc *desc,
                                              dnl_convention convention)
{
    dnl_generator g = {x, desc, DNL_AMX_COLS, 0, false};
    bool exact = desc->row_counts == DNL_ROWS_EXACT;
    /* Known rows are shared evenly, so that little is done twice: 20 are two tiles of 10. */
    int64_t tiles = dnl_div_up(desc->rows, DNL_AMX_ROWS);
    int64_t height = exact ? dnl_div_up(desc->rows, tiles) : dnl_min(desc->rows, DNL_AMX_ROWS);
    dnl_amx amx = {&g, (int)height, 0, 0, dnl_emit_finisher(&g)};

    dnl_label start = dnl_emit_entry(&g, convention, (int)DNL_AMX_FRAME_BYTES - DNL_FRAME_BYTES);
    dnl_emit_configure(&amx);
    DNL_MARK(x, "set up the loops over blocks");
    dnl_emit_tail_mask(&g, DNL_MASK_COLS, desc->cols);
    if (desc->prefetch_rate > 0)
        dnl_emit_prefetch_start(&g);
    dnl_x86_ri(x, DNL_X_MOV_I, DNL_ROW, 0);
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(DNL_FRAME_PENDING_ROW), DNL_ROW);
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(DNL_FRAME_PENDING_END), DNL_ROW);

    if (tiles > 1)
        dnl_emit_amx_rows(&amx, 2);
    if (tiles % 2 || !exact)
        dnl_emit_amx_rows(&amx, 1);
    DNL_MARK(x, "release the tiles");
    /* Tiles in use add 8 KiB to each switch of threads, and keep the core from deep sleep. */
    dnl_x86_t(x, DNL_TILERELEASE, 0);
    dnl_emit_finish_share(&amx, 1);
    dnl_emit_exit(&g, convention);
    return start;
}

#endif

/* ================================================================================================
 * src/x86/amx_tiling.h
 * ============================================================================================= */

/* Chooses a product's format and steps on AMX, and estimates its cycles there. */
#ifndef DNL_X86_AMX_TILING_H
#define DNL_X86_AMX_TILING_H

/* Cycles on Sapphire Rapids. These are estimates, and have not been measured with this library. */
enum {
    DNL_AMX_MULTIPLY = 16, /* from one to the next, and likewise for stores */
    DNL_AMX_STORE = 16,
    /* No step is shorter than a multiply's latency, since the next one reuses its registers. */
    DNL_AMX_LATENCY = 52,
    DNL_AMX_L2_ROW = 2, /* for each row of a tile that comes from L2 */
    /* What nothing overlaps: the configuration, and the last sums' trip through the stack. */
    DNL_AMX_CALL = 220 + 200
};

/* Returns false if the tiles cannot take these types. */
DNL_COLD static bool dnl_amx_format(const dnl_cpu *cpu, const dnl_product *p, dnl_format *format)
{
    dnl_format same = {p->a, p->b, 4 / dnl_type_size(p->a)}, bf16 = {DNL_BF16, DNL_BF16, 2};
    *format = same;
    if (dnl_sums_integers(p))
        return true;
    if (p->a == DNL_F16 && p->b == DNL_F16)
        return (cpu->features & DNL_CPU_AMX_FP16) != 0;
    /* With few rows the time goes into reading B, which widening would double. */
    bool compressed = p->m <= DNL_MAX_ROWS_FOR_NARROW_B && dnl_type_size(p->b) == 1;
    *format = bf16;
    return dnl_suits_bf16(p) && !compressed;
}

/* The groups in a step: the fewest steps that cover k, with the least padding. A k of 48 in bf16 is
 * two steps of 24, and so A can be read in place. */
static int64_t dnl_amx_step_groups(int64_t groups)
{
    return dnl_div_up(groups, dnl_div_up(groups, DNL_AMX_ROWS));
}

DNL_COLD static double dnl_amx_cycles(const dnl_cpu *cpu, const dnl_product *p,
                                      const dnl_tile *tile)
{
    int64_t steps = dnl_div_up(p->k, tile->granule), groups = tile->granule / tile->format.group;
    int64_t row_tiles = dnl_div_up(p->m, DNL_AMX_ROWS), col_tiles = dnl_div_up(p->n, DNL_AMX_COLS);
    double b_bytes = (double)(steps * groups) * (double)(col_tiles * DNL_AMX_ROW_BYTES);
    bool b_in_l1 = dnl_stays_in_l1(cpu, b_bytes);

    double cycles = DNL_AMX_CALL;
    for (int64_t down = 1; down <= 2; down++) {
        for (int64_t across = 1; across <= 2; across++) {
            double blocks = (double)(down == 2 ? row_tiles / 2 : row_tiles % 2) *
                            (double)(across == 2 ? col_tiles / 2 : col_tiles % 2);
            int64_t step = dnl_max(down * across * DNL_AMX_MULTIPLY, DNL_AMX_LATENCY);
            if (!b_in_l1)
                step = dnl_max(step, across * groups * DNL_AMX_L2_ROW);
            cycles +=
                blocks * (double)(steps * step + DNL_AMX_LATENCY + down * across * DNL_AMX_STORE);
        }
    }
    return cycles;
}

static bool dnl_choose_amx_tile(const dnl_backend *backend, const dnl_product *p, dnl_tile *tile)
{
    if (p->k == 0 || !dnl_amx_format(backend->cpu, p, &tile->format))
        return false;
    int group = tile->format.group;
    tile->mr = (int)dnl_min(p->m, 2 * (int64_t)DNL_AMX_ROWS);
    tile->nr = p->n > DNL_AMX_COLS ? 2 * DNL_AMX_COLS : DNL_AMX_COLS;
    tile->granule = group * (int)dnl_amx_step_groups(dnl_div_up(p->k, group));
    tile->chains = 1;
    tile->cycles = dnl_amx_cycles(backend->cpu, p, tile);
    return true;
}

#endif

/* ================================================================================================
 * src/x86/backend.h
 * ============================================================================================= */

/* The x86 back end: collects an op's kernels in one buffer, and then makes it executable. */
#ifndef DNL_X86_BACKEND_H
#define DNL_X86_BACKEND_H

/* A kernel that waits for the address of its code. */
typedef struct dnl_entry {
    struct dnl_entry *next;
    dnl_kernel *kernel;
    dnl_label start;
} dnl_entry;

typedef struct dnl_x86_backend {
    dnl_backend base;
    dnl_x86 x;
    dnl_convention convention;
    dnl_entry *entries;
    bool uses_tiles;
} dnl_x86_backend;

static bool dnl_x86_tile(const dnl_backend *base, const dnl_product *product, dnl_tile *tile)
{
    if (product->method != DNL_METHOD_TILES)
        return dnl_choose_vector_tile(base, product, tile);
    return base->isa == DNL_ISA_AMX && dnl_choose_amx_tile(base, product, tile);
}

static dnl_label dnl_x86_emit(dnl_x86_backend *self, const dnl_kernel_desc *desc)
{
    if (desc->method != DNL_METHOD_TILES)
        return dnl_emit_kernel(&self->x, desc, self->convention);
    if (desc->k == 0) { /* with nothing to multiply, only the epilogue is left */
        dnl_kernel_desc map = *desc;
        map.method = DNL_METHOD_MAP;
        return dnl_emit_kernel(&self->x, &map, self->convention);
    }
    self->uses_tiles = true;
    return dnl_emit_amx_kernel(&self->x, desc, self->convention);
}

DNL_COLD static void dnl_x86_build(dnl_backend *base, const dnl_kernel_desc *desc,
                                   dnl_kernel *kernel)
{
    dnl_x86_backend *self = (dnl_x86_backend *)base;
    dnl_entry *entry = (dnl_entry *)dnl_arena_take(self->x.arena, sizeof *entry);
    base->arena->failed |= desc->program->overflow;
    if (!entry || desc->program->overflow)
        return;
    entry->next = self->entries;
    entry->kernel = kernel;
    DNL_MARK_KERNEL(self, desc);
    entry->start = dnl_x86_emit(self, desc);
    self->entries = entry;
}

/* `isa` is AVX2 or higher. The buffer comes from `temporary`, and is needed until the finish. */
static void dnl_x86_start(dnl_x86_backend *self, dnl_isa isa, const dnl_cpu *cpu, dnl_arena *arena,
                          dnl_arena *temporary)
{
    DNL_CLEAR(*self);
    self->base.isa = isa;
    self->base.lanes = isa == DNL_ISA_AVX2 ? 8 : 16;
    self->base.live_values = dnl_vector_registers(&self->base) - DNL_STEP_REGISTERS;
    self->base.rounds_bf16 = isa != DNL_ISA_AVX2 && cpu->features & DNL_CPU_AVX512_BF16;
    self->base.near_stride = isa == DNL_ISA_AVX2 ? 0 : DNL_WIDEST_COMB;
    self->base.woven_rows = isa == DNL_ISA_AVX2 ? 1 : DNL_MOST_WOVEN_ROWS;
    self->base.cpu = cpu;
    self->base.arena = arena;
    self->base.tile = dnl_x86_tile;
    self->base.build = dnl_x86_build;
    self->x.arena = temporary;
    self->x.width = 4 * self->base.lanes;
#ifdef _WIN32
    self->convention = DNL_WIN64;
#endif
}

/* Maps the code, and points each kernel at its own. Returns null, or why that cannot be done. */
DNL_COLD static const char *dnl_x86_finish(dnl_x86_backend *self, dnl_pages *pages, dnl_info *info)
{
    dnl_x86 *x = &self->x;
    if (self->base.isa == DNL_ISA_AMX && !self->uses_tiles)
        info->isa = DNL_ISA_AVX512;
    if (!self->entries)
        return NULL;
    if (x->error)
        return x->error;
    /* Keeps the code aligned, with readable bytes before it, where sanitizers look for a tag. */
    int before = (int)dnl_round_up(dnl_max(x->constants, 1), DNL_CACHE_LINE);
    memset(x->origin - before, 0, (size_t)(before - x->constants));
    if (!dnl_pages_create(pages, x->origin - before, (size_t)before + (size_t)x->size))
        return "the system refused executable memory";
    if (self->uses_tiles && !dnl_request_amx())
        return "the system refused permission to use AMX";

    const char *code = (const char *)pages->start + before;
    for (const dnl_entry *entry = self->entries; entry; entry = entry->next) {
        const char *start = code + entry->start;
        memcpy(&entry->kernel->run, &start, sizeof start);
    }
    DNL_MARK_FINISHED(self);
    info->code = code;
    info->code_bytes = (size_t)x->size;
    return NULL;
}

#endif

#endif /* DNL_JIT */

/* ================================================================================================
 * src/ops/op.h
 * ============================================================================================= */

/* What an op is once it has been created: a table of operands, and a list of stages.
 *
 * Each operand has a slot, whose address comes from the run's arguments, from the op's own memory
 * or from scratch. A stage is a contraction or a map over some of the slots. Most ops have one
 * stage that runs, and one for each constant, which packs it at creation and at dnl_update. */
#ifndef DNL_OPS_OP_H
#define DNL_OPS_OP_H

enum {
    DNL_NO_SLOT = -1,
    DNL_SLOT_NEW = DNL_SLOT_A, /* while a constant is packed: the user's copy of it */
    DNL_NO_FIELD = -1,
    DNL_NOT_DYNAMIC = -1,
    DNL_QUANTIZATION_FIELDS = 6 /* of dnl_args, in a row from src_scale */
};

#define DNL_FIELD(name) ((int)offsetof(dnl_args, name))
#define DNL_QUANTIZATION_FIELD(i) (DNL_FIELD(src_scale) + (i) * (int)sizeof(void *))
#define DNL_RNN_FIELD(name) ((int)(sizeof(dnl_args) + offsetof(dnl_rnn_args, name)))

typedef enum dnl_origin {
    DNL_FROM_ARGS,   /* the field must be set */
    DNL_FROM_OP,     /* the field, if there is one, must not be */
    DNL_FROM_EITHER, /* an empty tensor: the field does not matter */
    DNL_FROM_SCRATCH
} dnl_origin;

typedef struct dnl_binding {
    dnl_origin origin;
    int field;     /* its offset in dnl_args, followed by dnl_rnn_args */
    bool optional; /* DNL_FROM_ARGS only: the field may be null after all */
    char *memory;
    int64_t scratch_offset;
} dnl_binding;

/* An output and another operand that must not meet. They do if the distance from the one's address
 * to the other's, plus `before`, is below `span`. */
typedef struct dnl_conflict {
    int output, other;
    bool may_coincide; /* they have one layout, and each element is read before it is written */
    uintptr_t before, span;
} dnl_conflict;

/* Where an operand lies around its address. */
typedef struct dnl_footprint {
    dnl_extent extent;
    dnl_tensor tensor;
} dnl_footprint;

/* What one run hands to its stages. */
typedef struct dnl_frame {
    dnl_call call;         /* its slots are the operands' addresses */
    int64_t batch, length; /* of a dynamic op */
    char *scratch;
    const dnl_executor *executor;
} dnl_frame;

/* Which of the op's slots a stage reads and writes. Its epilogue finds the others as they are. */
typedef struct dnl_route {
    int a, b, dst;
    int slots;    /* how many the epilogue may look at */
    int constant; /* the slot whose update runs the stage, or DNL_NO_SLOT if every run does */
} dnl_route;

/* A stage that is one kernel call. */
typedef struct dnl_single_call {
    const dnl_kernel *kernel;
    dnl_route route;
    int64_t rows, dynamic_rows; /* the second is for each unit of the batch */
} dnl_single_call;

typedef struct dnl_stage {
    struct dnl_stage *next;
    void (*run)(const void *plan, const dnl_frame *frame);
    const void *plan;
    int constant;  /* as in dnl_route */
    char *scratch; /* a constant's stage has its own, since an update brings none */
} dnl_stage;

struct dnl_op {
    /* What a small run reads comes first. */
    int slots, conflict_count;
    unsigned undeclared; /* a bit for each of dnl_args' scales and zero points that a run refuses */
    int64_t max_batch, max_length;
    int64_t min_length; /* any less makes no output */
    int64_t scratch_bytes;
    const struct dnl_brgemm_plan *brgemm; /* null in other ops */
    dnl_single_call shortcut;             /* if that is all that a run does, */
    dnl_single_call sequel;               /* but for this, which writes another slot */
    dnl_conflict *conflicts;
    dnl_binding bindings[DNL_MAX_SLOTS];

    dnl_stage *stages;
    int64_t operand_scratch;   /* operands that live in scratch come first, then the stages' room */
    char *scratch;             /* null if the caller brings it */
    dnl_footprint *footprints; /* one for each slot, if the op takes scratch or a workspace */
    dnl_atomic busy;
    dnl_executor executor;
    /* The op's own checks of a run, or null. */
    dnl_status (*admit)(const dnl_op *op, const dnl_args *args, const dnl_frame *frame);
    dnl_op *part; /* another op that this one runs and owns */

    const char *name;
    const char *fallback; /* why generated code is not used, or null */
    dnl_info info;
    dnl_pages pages;
    dnl_arena arena;
};

/* The cycles of work that make another thread worth waking. */
static const double dnl_cycles_a_worker = 12000;

/* What a lane program's step takes on a vector, on average: many are constants or fold away. */
static const double dnl_cycles_a_lane_step = 0.3;

static inline int dnl_workers_for(double cycles, int available)
{
    double wanted = cycles / dnl_cycles_a_worker;
    return wanted >= available ? available : (int)dnl_max((int64_t)wanted, 1);
}

/* dnl_parallel_for on a run's executor, for any number of tasks. */
static inline void dnl_spread(const dnl_frame *frame, int workers, int64_t tasks, dnl_task *task,
                              void *context)
{
    dnl_parallel_for(frame->executor, tasks > INT32_MAX ? 1 : (int)dnl_min(workers, tasks), tasks,
                     task, context);
}

#endif

/* ================================================================================================
 * src/ops/overlap.h
 * ============================================================================================= */

/* Whether a block of the caller's memory, its scratch or an RNN's workspace, meets a live tensor.
 * Nearly always the tensor's extent settles it. The rest is for a block that lies in a tensor's
 * gaps, or right after a buffer that is only long enough for this run of a dynamic op. */
#ifndef DNL_OPS_OVERLAP_H
#define DNL_OPS_OVERLAP_H

/* The part of a tensor that a run is sure to use. Any dimension as long as a maximum may be the one
 * that varies, and so may the last, which in a convolution is a width that follows the length. */
DNL_COLD static dnl_tensor dnl_part_in_use(const dnl_op *op, const dnl_frame *frame,
                                           const dnl_tensor *whole)
{
    dnl_tensor part = *whole;
    for (int i = 0; i < part.rank; i++) {
        if (whole->shape[i] == op->max_batch)
            part.shape[i] = frame->batch;
        if (whole->shape[i] == op->max_length)
            part.shape[i] = dnl_min(part.shape[i], frame->length);
        else if (i == part.rank - 1 && frame->length < op->max_length)
            part.shape[i] = 1;
    }
    return part;
}

/* Whether an element lies in the `bytes` that start `from` bytes after the tensor's address. Each
 * round narrows the tensor to the first slice, along its longest stride, that ends after `from`. */
DNL_COLD static bool dnl_has_element_in(dnl_tensor tensor, int64_t from, int64_t bytes)
{
    dnl_extent extent = dnl_extent_of(&tensor);
    from -= extent.start;
    while (from < extent.bytes && from + bytes > 0) {
        int outer = 0;
        int64_t stride = 0;
        for (int i = 0; i < tensor.rank; i++) {
            if (tensor.shape[i] > 1 && dnl_abs(dnl_byte_stride(&tensor, i)) > stride) {
                outer = i;
                stride = dnl_abs(dnl_byte_stride(&tensor, i));
            }
        }
        extent.bytes -= stride * (tensor.shape[outer] - 1);
        if (stride == 0 || stride < extent.bytes) /* one element, or slices that run together */
            return true;
        tensor.shape[outer] = 1;
        if (from >= extent.bytes)
            from -= ((from - extent.bytes) / stride + 1) * stride;
    }
    return false;
}

static inline bool dnl_block_meets(const dnl_op *op, const dnl_frame *frame, const void *block,
                                   size_t bytes, const dnl_footprint *f, uintptr_t address)
{
    /* How far the block's last byte is after the tensor's lowest. It wraps if it is before. */
    uintptr_t last = (uintptr_t)block + bytes - 1 - address - (uintptr_t)f->extent.start;
    return last < (uintptr_t)f->extent.bytes + bytes - 1 &&
           dnl_has_element_in(dnl_part_in_use(op, frame, &f->tensor),
                              f->extent.start + (int64_t)last + 1 - (int64_t)bytes, (int64_t)bytes);
}

/* `field` is the block's own place in the arguments. */
static bool dnl_meets_a_tensor(const dnl_op *op, const dnl_frame *frame, const void *block,
                               size_t bytes, int field)
{
    for (int slot = DNL_SLOT_DST; slot < op->slots; slot++) {
        const dnl_binding *binding = &op->bindings[slot];
        const char *address = frame->call.slot[slot];
        if (binding->origin == DNL_FROM_ARGS && binding->field != field && address &&
            dnl_block_meets(op, frame, block, bytes, &op->footprints[slot], (uintptr_t)address))
            return true;
    }
    return false;
}

#endif

/* ================================================================================================
 * src/ops/run.h
 * ============================================================================================= */

/* Running, updating, inspecting and destroying an op. */
#ifndef DNL_OPS_RUN_H
#define DNL_OPS_RUN_H

static inline char *dnl_field(const dnl_args *args, int field)
{
    char *address = NULL;
    if (!DNL_RARELY((size_t)field >= sizeof *args))
        memcpy(&address, (const char *)args + field, sizeof address);
    else if (field != DNL_NO_FIELD && args->rnn)
        memcpy(&address, (const char *)args->rnn + ((size_t)field - sizeof *args), sizeof address);
    return address;
}

static inline bool dnl_conflict_occurs(const dnl_conflict *c, uintptr_t distance)
{
    return DNL_RARELY(distance + c->before < c->span) && !(distance == 0 && c->may_coincide);
}

/* A bit for each scale and zero point that `args` has. */
static unsigned dnl_quantization_given(const dnl_args *args)
{
    return (args->src_scale ? 1u : 0) | (args->src_zero_point ? 2u : 0) |
           (args->weights_scale ? 4u : 0) | (args->weights_zero_point ? 8u : 0) |
           (args->dst_scale ? 16u : 0) | (args->dst_zero_point ? 32u : 0);
}

/* Whether it has one that the descriptor left out. Most runs have none, and pay for one branch. */
static inline bool dnl_has_undeclared(const dnl_op *op, const dnl_args *args)
{
    uintptr_t any = (uintptr_t)args->src_scale | (uintptr_t)args->src_zero_point |
                    (uintptr_t)args->weights_scale | (uintptr_t)args->weights_zero_point |
                    (uintptr_t)args->dst_scale | (uintptr_t)args->dst_zero_point;
    return DNL_RARELY(any) && dnl_quantization_given(args) & op->undeclared;
}

/* Fills in the address of every operand, and checks them all before anything is written. */
DNL_ALWAYS_INLINE dnl_status dnl_bind(const dnl_op *op, const dnl_args *args, char **slots)
{
    if (dnl_has_undeclared(op, args))
        return DNL_UNEXPECTED_POINTER;
    for (int slot = DNL_SLOT_DST; slot < op->slots; slot++) {
        const dnl_binding *binding = &op->bindings[slot];
        char *address = dnl_field(args, binding->field);
        if (binding->origin == DNL_FROM_ARGS) {
            if (DNL_RARELY(!address) && !binding->optional)
                return DNL_MISSING_POINTER;
        } else {
            if (DNL_RARELY(address) && binding->origin == DNL_FROM_OP)
                return DNL_UNEXPECTED_POINTER;
            address = binding->memory;
        }
        slots[slot] = address;
    }
    for (int i = 0; i < op->conflict_count; i++) {
        const dnl_conflict *c = &op->conflicts[i];
        uintptr_t distance = (uintptr_t)slots[c->other] - (uintptr_t)slots[c->output];
        if (dnl_conflict_occurs(c, distance) && slots[c->output] && slots[c->other])
            return DNL_ALIASED;
    }
    return DNL_OK;
}

static dnl_status dnl_run_stages(dnl_op *op, const dnl_args *args, dnl_frame *frame)
{
    dnl_status status = op->admit ? op->admit(op, args, frame) : DNL_OK;
    if (status != DNL_OK)
        return status;
    bool own_scratch = op->scratch_bytes > 0 && !args->scratch;
    frame->scratch = NULL;
    if (op->scratch_bytes > 0) {
        if (own_scratch ? !op->scratch : args->scratch_bytes < op->info.scratch_bytes)
            return DNL_SMALL_SCRATCH;
        if (!own_scratch && dnl_meets_a_tensor(op, frame, args->scratch, op->info.scratch_bytes,
                                               DNL_FIELD(scratch)))
            return DNL_ALIASED;
        if (own_scratch && !dnl_try_hold(&op->busy))
            return DNL_BUSY;
        char *scratch = own_scratch ? op->scratch : dnl_align(args->scratch, DNL_CACHE_LINE);
        for (int slot = DNL_SLOT_FREE; op->operand_scratch && slot < op->slots; slot++)
            if (op->bindings[slot].origin == DNL_FROM_SCRATCH)
                frame->call.slot[slot] = scratch + op->bindings[slot].scratch_offset;
        frame->scratch = scratch + op->operand_scratch;
    }

    frame->executor = &op->executor;
    for (const dnl_stage *stage = op->stages; stage; stage = stage->next)
        if (stage->constant == DNL_NO_SLOT)
            stage->run(stage->plan, frame);
    if (own_scratch)
        dnl_let_go(&op->busy);
    return DNL_OK;
}

/* This leaves the slots where they are: a copy's wide loads would wait for their narrow stores. */
static inline void dnl_take_shortcut(const dnl_single_call *single, int64_t batch, dnl_call *call)
{
    call->rows = single->rows + single->dynamic_rows * batch;
    call->slot[DNL_SLOT_A] = call->slot[single->route.a];
    call->slot[DNL_SLOT_B] = call->slot[single->route.b];
    dnl_call_kernel(single->kernel, call);
}

static inline dnl_status dnl_execute(dnl_op *op, const dnl_args *args, int64_t batch,
                                     int64_t length)
{
    dnl_frame frame;
    dnl_status status = dnl_bind(op, args, frame.call.slot);
    if (status != DNL_OK)
        return status;

    if (!op->shortcut.kernel) {
        frame.batch = batch;
        frame.length = length;
        return dnl_run_stages(op, args, &frame);
    }
    dnl_take_shortcut(&op->shortcut, batch, &frame.call);
    if (op->sequel.kernel) {
        frame.call.slot[DNL_SLOT_DST] = frame.call.slot[op->sequel.route.dst];
        dnl_take_shortcut(&op->sequel, batch, &frame.call);
    }
    return DNL_OK;
}

DNNL_LITE_API dnl_status dnl_run(dnl_op *op, const dnl_args *args)
{
    if (!op || !args)
        return DNL_MISSING_POINTER;
    if (op->brgemm)
        return dnl_brgemm_strided(op, args, 1, 0, 0);
    return op->max_batch == DNL_NOT_DYNAMIC ? dnl_execute(op, args, 1, 1) : DNL_INVALID;
}

DNNL_LITE_API dnl_status dnl_run_sized(dnl_op *op, const dnl_args *args, int64_t batch,
                                       int64_t length)
{
    if (!op || !args)
        return DNL_MISSING_POINTER;
    if (op->max_batch == DNL_NOT_DYNAMIC)
        return DNL_INVALID;
    bool has_length = op->max_length != DNL_NOT_DYNAMIC;
    if (batch < 0 || batch > op->max_batch ||
        (has_length && (length < 0 || length > op->max_length)))
        return DNL_BAD_SIZE;
    if (batch == 0 || (has_length && length < dnl_max(op->min_length, 1)))
        return DNL_OK;
    return dnl_execute(op, args, batch, length);
}

/* Runs the stages that pack one constant, on the calling thread. */
static void dnl_pack_constant(const dnl_op *op, int slot, const void *data)
{
    dnl_frame frame;
    DNL_CLEAR(frame);
    for (int i = 0; i < op->slots; i++)
        frame.call.slot[i] = op->bindings[i].memory;
    frame.call.slot[DNL_SLOT_NEW] = (char *)data;
    frame.batch = op->max_batch;
    frame.length = op->max_length;
    for (const dnl_stage *stage = op->stages; stage; stage = stage->next) {
        frame.scratch = stage->scratch;
        if (stage->constant == slot)
            stage->run(stage->plan, &frame);
    }
}

DNNL_LITE_API dnl_status dnl_update(dnl_op *op, const dnl_args *args)
{
    if (!op || !args)
        return DNL_MISSING_POINTER;
    if (dnl_has_undeclared(op, args))
        return DNL_UNEXPECTED_POINTER;
    for (int slot = DNL_SLOT_DST; slot < op->slots; slot++) {
        const dnl_binding *binding = &op->bindings[slot];
        bool takes_none = binding->origin == DNL_FROM_ARGS || !binding->memory;
        if (takes_none && dnl_field(args, binding->field))
            return DNL_UNEXPECTED_POINTER;
    }
    for (int slot = DNL_SLOT_FREE; slot < op->slots; slot++) {
        const char *data = dnl_field(args, op->bindings[slot].field);
        if (data)
            dnl_pack_constant(op, slot, data);
    }
    return DNL_OK;
}

DNNL_LITE_API void dnl_destroy(dnl_op *op)
{
    while (op) {
        dnl_op *part = op->part;
        dnl_pages_destroy(&op->pages);
        dnl_arena_free(op->arena);
        op = part;
    }
}

DNNL_LITE_API dnl_info dnl_inspect(const dnl_op *op)
{
    dnl_info none;
    DNL_CLEAR(none);
    none.algorithm = "none";
    return op ? op->info : none;
}

DNNL_LITE_API const char *dnl_isa_name(dnl_isa isa)
{
    static const char *const names[] = {"best", "portable", "avx2", "avx512", "amx"};
    return (unsigned)isa < (unsigned)DNL_COUNT(names) ? names[isa] : "unknown";
}

DNNL_LITE_API const char *dnl_describe(const dnl_op *op, char *text, size_t capacity)
{
    if (!text || capacity == 0)
        return text;
    if (!op) {
        snprintf(text, capacity, "no op");
        return text;
    }
    const dnl_info *info = &op->info;
    snprintf(text, capacity,
             "%s: %s %s, tile %dx%d, block %lldx%lldx%lld, splits %d, tasks %lld%s%s", op->name,
             dnl_isa_name(info->isa), info->algorithm, info->mr, info->nr, (long long)info->mc,
             (long long)info->nc, (long long)info->kc, info->splits, (long long)info->tasks,
             op->fallback ? ", because " : "", op->fallback ? op->fallback : "");
    return text;
}

#endif

/* ================================================================================================
 * src/ops/space.h
 * ============================================================================================= */

/* The loops of a stage, before their order is chosen: for each dimension its size, and the bytes
 * that every slot moves along it. Transposes, broadcasts and batches are all just strides here. */
#ifndef DNL_OPS_SPACE_H
#define DNL_OPS_SPACE_H

typedef struct dnl_dim {
    int64_t size;
    int64_t dynamic; /* if not 0, its size in a run is this times the batch */
    bool reduced;    /* a product sums along it */
    int64_t stride[DNL_MAX_SLOTS];
} dnl_dim;

typedef struct dnl_space {
    int rank;
    dnl_dim dim[DNL_MAX_RANK + 4]; /* a grouped convolution in three dimensions has ten loops */
} dnl_space;

DNL_COLD static dnl_dim *dnl_add_dim(dnl_space *space, int64_t size, bool reduced)
{
    dnl_dim *dim = &space->dim[space->rank++];
    DNL_CLEAR(*dim);
    dim->size = size;
    dim->reduced = reduced;
    return dim;
}

/* A dimension along which only the source and the destination move. */
DNL_COLD static dnl_dim dnl_copy_dim(int64_t size, int64_t from, int64_t to)
{
    dnl_dim dim;
    DNL_CLEAR(dim);
    dim.size = size;
    dim.stride[DNL_SLOT_A] = from;
    dim.stride[DNL_SLOT_DST] = to;
    return dim;
}

/* Gives a slot the strides of a tensor, broadcast over the space's first `rank` dimensions. */
DNL_COLD static void dnl_attach(dnl_space *space, int rank, int slot, const dnl_tensor *tensor)
{
    for (int i = 0; i < rank; i++)
        space->dim[i].stride[slot] = dnl_byte_stride(tensor, i + tensor->rank - rank);
}

/* One dimension for each of an output's. */
static void dnl_start_space(dnl_space *space, const dnl_tensor *dst)
{
    space->rank = 0;
    for (int i = 0; i < dst->rank; i++)
        dnl_add_dim(space, dst->shape[i], false);
    dnl_attach(space, dst->rank, DNL_SLOT_DST, dst);
}

/* Takes a dimension out. An index of -1 gives one of size 1, and changes nothing. */
DNL_COLD static dnl_dim dnl_remove_dim(dnl_space *space, int index)
{
    dnl_dim dim;
    if (index < 0) {
        DNL_CLEAR(dim);
        dim.size = 1;
        return dim;
    }
    dim = space->dim[index];
    space->rank--;
    memmove(&space->dim[index], &space->dim[index + 1], (size_t)(space->rank - index) * sizeof dim);
    return dim;
}

/* Whether, in every slot, a step along `outer` is a whole walk along `inner`. */
DNL_COLD static bool dnl_continues(const dnl_dim *outer, const dnl_dim *inner)
{
    for (int slot = 0; slot < DNL_MAX_SLOTS; slot++)
        if (outer->stride[slot] != inner->stride[slot] * inner->size)
            return false;
    return outer->reduced == inner->reduced && !inner->dynamic;
}

/* Leaves as few dimensions as will do. Returns false if there is nothing to write. */
DNL_COLD static bool dnl_simplify(dnl_space *space)
{
    for (int i = space->rank - 1; i >= 0; i--) {
        if (space->dim[i].size == 0 && !space->dim[i].reduced)
            return false;
        if (space->dim[i].size == 1)
            dnl_remove_dim(space, i);
    }
    for (int pair = 0; pair < space->rank * space->rank; pair++) {
        int index = pair / space->rank;
        dnl_dim *outer = &space->dim[index], *inner = &space->dim[pair % space->rank];
        if (outer != inner && dnl_continues(outer, inner)) {
            inner->dynamic = outer->dynamic * inner->size;
            inner->size *= outer->size;
            dnl_remove_dim(space, index);
            pair = -1;
        }
    }
    return true;
}

static inline int64_t dnl_size_in_run(const dnl_dim *dim, const dnl_frame *frame)
{
    return dim->dynamic && frame ? dim->dynamic * frame->batch : dim->size;
}

/* The points in a space: in one run, or at most if `frame` is null. */
static inline int64_t dnl_points(const dnl_space *space, const dnl_frame *frame)
{
    int64_t points = 1;
    for (int i = 0; i < space->rank; i++)
        points *= dnl_size_in_run(&space->dim[i], frame);
    return points;
}

/* Takes the next digit off a mixed-radix number. Most bases are 1, and need no division. */
static inline int64_t dnl_next_digit(int64_t *number, int64_t base)
{
    int64_t digit = *number;
    if (base == 1)
        return 0;
    *number = digit < base ? 0 : digit / base;
    return digit - *number * base;
}

static inline void dnl_move_along(char **slots, int count, const dnl_dim *dim, int64_t steps)
{
    for (int slot = 0; steps && slot < count; slot++)
        if (dim->stride[slot])
            slots[slot] += steps * dim->stride[slot];
}

/* Moves the first `count` slots to the space's given point, counted with the last dimension
 * fastest. */
static inline void dnl_move_to_point(char **slots, int count, const dnl_space *space, int64_t point,
                                     const dnl_frame *frame)
{
    for (int i = space->rank - 1; i >= 0 && point; i--) {
        const dnl_dim *dim = &space->dim[i];
        int64_t index = dnl_next_digit(&point, dnl_size_in_run(dim, frame));
        for (int slot = 0; slot < count; slot++)
            if (dim->stride[slot])
                slots[slot] += index * dim->stride[slot];
    }
}

static inline void dnl_route_slots(char **slots, const dnl_route *route, const dnl_frame *frame)
{
    char *const *operands = frame->call.slot;
    for (int slot = DNL_SLOT_FREE; slot < route->slots; slot++)
        slots[slot] = operands[slot];
    slots[DNL_SLOT_A] = operands[route->a];
    slots[DNL_SLOT_B] = operands[route->b];
    slots[DNL_SLOT_PARTIAL] = NULL;
    slots[DNL_SLOT_DST] = operands[route->dst];
}

/* Starts a kernel's description, with `rows` and `cols` as the dimensions of its tile. */
DNL_COLD static void dnl_describe_kernel(dnl_kernel_desc *desc, dnl_method method,
                                         const dnl_dim *rows, const dnl_dim *cols,
                                         const dnl_program *program)
{
    DNL_CLEAR(*desc);
    desc->method = method;
    desc->rows = rows->size;
    desc->cols = cols->size;
    desc->program = program;
    for (int slot = 0; slot < DNL_MAX_SLOTS; slot++) {
        desc->layout[slot].row = rows->stride[slot];
        desc->layout[slot].col = cols->stride[slot];
    }
}

#endif

/* ================================================================================================
 * src/ops/setup.h
 * ============================================================================================= */

/* An op while it is being created: the state that an operation's recipe adds its operands and
 * stages to. */
#ifndef DNL_OPS_SETUP_H
#define DNL_OPS_SETUP_H

typedef struct dnl_operand {
    dnl_tensor tensor; /* as the user gave it, with explicit strides */
    dnl_tensor held;   /* as the epilogue finds it: a constant's copy is dense */
    bool output;
    bool elementwise; /* each output element needs only the matching element of this */
    bool read_again;  /* by a later stage, once dst has been written */
} dnl_operand;

typedef struct dnl_setup {
    dnl_op *op;
    dnl_backend *backend;
    const dnl_options *options;
    int workers;
    dnl_error *error;
    dnl_arena temporary;
    dnl_stage **last_stage;
    int64_t stage_scratch; /* the most that a running stage needs */
    dnl_operand operands[DNL_MAX_SLOTS];
    dnl_step steps[DNL_MAX_STEPS]; /* room for the program being built */
} dnl_setup;

/* Checks a descriptor and builds its op. It need not look for failed allocations. */
typedef bool dnl_recipe(dnl_setup *s, const void *desc);

#define DNL_REFUSE(s, ...) dnl_fail((s)->error, DNL_INVALID, __VA_ARGS__)

/* ---- Memory and stages ----------------------------------------------------------------------- */

DNL_COLD static void *dnl_keep(dnl_setup *s, size_t bytes)
{
    return dnl_arena_take(&s->op->arena, (int64_t)bytes);
}

static char *dnl_keep_buffer(dnl_setup *s, int64_t bytes)
{
    return dnl_take_buffer(&s->op->arena, bytes);
}

DNL_COLD static void dnl_add_stage(dnl_setup *s, void (*run)(const void *, const dnl_frame *),
                                   const void *plan, int constant, int64_t scratch_bytes)
{
    dnl_stage *stage = (dnl_stage *)dnl_keep(s, sizeof *stage);
    if (!stage)
        return;
    stage->run = run;
    stage->plan = plan;
    stage->constant = constant;
    if (constant == DNL_NO_SLOT)
        s->stage_scratch = dnl_max(s->stage_scratch, scratch_bytes);
    else if (scratch_bytes > 0)
        stage->scratch = dnl_keep_buffer(s, scratch_bytes);
    *s->last_stage = stage;
    s->last_stage = &stage->next;
}

static void dnl_run_single_call(const void *plan, const dnl_frame *frame)
{
    const dnl_single_call *single = (const dnl_single_call *)plan;
    dnl_call call;
    dnl_route_slots(call.slot, &single->route, frame);
    call.rows = single->rows + single->dynamic_rows * frame->batch;
    dnl_call_kernel(single->kernel, &call);
}

DNL_COLD static void dnl_add_single_call(dnl_setup *s, const dnl_kernel *kernel, dnl_route route,
                                         const dnl_dim *rows)
{
    dnl_single_call single = {kernel, route, rows->dynamic ? 0 : rows->size, rows->dynamic};
    dnl_single_call *kept = (dnl_single_call *)dnl_keep(s, sizeof single);
    if (kept)
        *kept = single;
    dnl_add_stage(s, dnl_run_single_call, kept, route.constant, 0);
    if (route.dst == DNL_SLOT_DST)
        s->op->shortcut = single;
    else if (s->op->shortcut.kernel && route.constant == DNL_NO_SLOT && route.a != DNL_SLOT_DST &&
             route.b != DNL_SLOT_DST)
        s->op->sequel = single;
}

DNL_COLD static dnl_program dnl_new_program(dnl_setup *s)
{
    return dnl_program_in(s->steps, DNL_MAX_STEPS);
}

/* An epilogue that only stores the sums, as they are. */
DNL_COLD static dnl_program dnl_raw_store_program(dnl_setup *s, int slot)
{
    dnl_program program = dnl_new_program(s);
    dnl_lane_store(&program, dnl_place_of(slot, DNL_S32), dnl_lane_input(&program));
    return program;
}

/* For `total` columns in blocks of desc->cols, builds a whole block's kernel and the last's. */
DNL_COLD static void dnl_build_full_and_last(dnl_setup *s, const dnl_kernel_desc *desc,
                                             int64_t total, dnl_kernel kernels[2])
{
    dnl_kernel_desc last = *desc;
    last.cols = total % desc->cols;
    if (desc->rows > 0 && total >= desc->cols)
        s->backend->build(s->backend, desc, &kernels[0]);
    if (desc->rows > 0 && last.cols > 0)
        s->backend->build(s->backend, &last, &kernels[1]);
}

/* ---- Slots ----------------------------------------------------------------------------------- */

DNL_COLD static int dnl_add_slot(dnl_setup *s, dnl_origin origin, int field)
{
    dnl_binding *binding = &s->op->bindings[s->op->slots];
    binding->origin = origin;
    binding->field = field;
    DNL_CLEAR(s->operands[s->op->slots]);
    return s->op->slots++;
}

/* For a tensor that is left out: a run then refuses a pointer that would go unused. */
static void dnl_add_absent(dnl_setup *s, int field)
{
    dnl_add_slot(s, DNL_FROM_OP, field);
}

/* Gives a checked tensor a slot. If it is constant, a stage must give it memory and pack it. */
DNL_COLD static int dnl_add_tensor(dnl_setup *s, const dnl_tensor *tensor, int field)
{
    bool empty = dnl_elements(tensor) == 0;
    dnl_origin origin = empty ? DNL_FROM_EITHER : tensor->data ? DNL_FROM_OP : DNL_FROM_ARGS;
    int slot = dnl_add_slot(s, origin, field);
    s->operands[slot].tensor = s->operands[slot].held = dnl_explicit(*tensor);
    if (empty || tensor->data)
        s->op->bindings[slot].memory = (char *)s->op; /* never read, but never null */
    return slot;
}

/* A slot for what one stage hands to another. It is in scratch unless it comes from a constant. */
DNL_COLD static int dnl_add_intermediate(dnl_setup *s, int64_t bytes, bool constant)
{
    dnl_op *op = s->op;
    int slot = dnl_add_slot(s, constant ? DNL_FROM_OP : DNL_FROM_SCRATCH, DNL_NO_FIELD);
    if (constant) {
        op->bindings[slot].memory = dnl_keep_buffer(s, bytes);
    } else {
        op->bindings[slot].scratch_offset = op->operand_scratch;
        op->operand_scratch += dnl_round_up(bytes, DNL_CACHE_LINE);
    }
    return slot;
}

static inline bool dnl_is_constant(const dnl_setup *s, int slot)
{
    return slot >= DNL_SLOT_FREE && s->op->bindings[slot].origin == DNL_FROM_OP &&
           s->operands[slot].tensor.data;
}

#endif

/* ================================================================================================
 * src/ops/conflicts.h
 * ============================================================================================= */

/* Which of an op's tensors must not overlap. Creation lists the pairs, so that a run needs only one
 * subtraction and one comparison for each. */
#ifndef DNL_OPS_CONFLICTS_H
#define DNL_OPS_CONFLICTS_H

DNL_COLD static bool dnl_same_layout(const dnl_tensor *a, const dnl_tensor *b)
{
    for (int i = 1; i <= DNL_MAX_RANK; i++)
        if (dnl_byte_stride(a, a->rank - i) != dnl_byte_stride(b, b->rank - i))
            return false;
    return dnl_type_size(a->type) == dnl_type_size(b->type);
}

/* Tensors with gaps may interleave, so those are only known to meet if they start at one address.
 * Of a dynamic op's, only the part that every run uses is known to be there. */
DNL_COLD static dnl_conflict dnl_conflict_between(const dnl_setup *s, int output, int other)
{
    dnl_frame least;
    least.batch = least.length = 1;
    dnl_tensor parts[] = {dnl_part_in_use(s->op, &least, &s->operands[output].tensor),
                          dnl_part_in_use(s->op, &least, &s->operands[other].tensor)};
    const dnl_tensor *a = &parts[0], *b = &parts[1];
    dnl_extent in_a = dnl_extent_of(a), in_b = dnl_extent_of(b);
    bool read_first = s->operands[other].elementwise && !s->operands[other].read_again;
    dnl_conflict conflict = {
        output, other,
        read_first && dnl_same_layout(&s->operands[output].tensor, &s->operands[other].tensor), 0,
        1};
    if (in_a.bytes > 0 && in_b.bytes > 0 &&
        in_a.bytes == dnl_elements(a) * dnl_type_size(a->type) &&
        in_b.bytes == dnl_elements(b) * dnl_type_size(b->type)) {
        conflict.before = (uintptr_t)(in_b.start + in_b.bytes - in_a.start - 1);
        conflict.span = (uintptr_t)(in_a.bytes + in_b.bytes - 1);
    }
    return conflict;
}

DNL_COLD static void dnl_list_conflicts(dnl_setup *s)
{
    dnl_op *op = s->op;
    int outputs = 0;
    for (int slot = DNL_SLOT_DST; slot < op->slots; slot++)
        outputs += s->operands[slot].output;
    op->conflicts =
        (dnl_conflict *)dnl_keep(s, (size_t)outputs * (size_t)op->slots * sizeof(dnl_conflict));

    for (int output = DNL_SLOT_DST; op->conflicts && output < op->slots; output++) {
        if (!s->operands[output].output || op->bindings[output].origin != DNL_FROM_ARGS)
            continue;
        for (int other = DNL_SLOT_DST; other < op->slots; other++)
            if (op->bindings[other].origin == DNL_FROM_ARGS &&
                (other > output || !s->operands[other].output))
                op->conflicts[op->conflict_count++] = dnl_conflict_between(s, output, other);
    }
}

/* Keeps what a run needs to check the caller's scratch or workspace against the tensors. */
DNL_COLD static void dnl_list_footprints(dnl_setup *s)
{
    dnl_op *op = s->op;
    op->footprints = (dnl_footprint *)dnl_keep(s, (size_t)op->slots * sizeof(dnl_footprint));
    for (int slot = DNL_SLOT_DST; op->footprints && slot < op->slots; slot++) {
        op->footprints[slot].tensor = s->operands[slot].tensor;
        op->footprints[slot].extent = dnl_extent_of(&s->operands[slot].tensor);
    }
}

#endif

/* ================================================================================================
 * src/ops/create.h
 * ============================================================================================= */

/* Creating an op: it starts the best back end, follows the operation's recipe on it, and packs the
 * constants. If generated code cannot be used, it starts again on a lesser one. */
#ifndef DNL_OPS_CREATE_H
#define DNL_OPS_CREATE_H

static bool dnl_check_options(const dnl_options *options, dnl_error *error)
{
    const dnl_executor *executor = &options->executor;
    if (!DNL_CHECK_ENUM(options->max_isa, "options.max_isa", DNL_ISA_AMX, error) ||
        !DNL_CHECK_ENUM(options->math, "options.math", DNL_MATH_BF16, error))
        return false;
    if (executor->workers < 0 || (executor->workers > 1 && !executor->parallel_for))
        return dnl_fail(error, DNL_INVALID, "options.executor has %d workers and %s parallel_for",
                        executor->workers, executor->parallel_for ? "a" : "no");
    return dnl_check_allocator(&options->allocator, error);
}

static dnl_isa dnl_best_isa(const dnl_cpu *cpu, dnl_isa cap)
{
    dnl_isa isa = DNL_ISA_PORTABLE;
    if (DNL_JIT && cpu->features & DNL_CPU_AVX2)
        isa = cpu->features & DNL_CPU_AVX512 ? DNL_ISA_AVX512 : DNL_ISA_AVX2;
    if (isa == DNL_ISA_AVX512 && cpu->features & DNL_CPU_AMX)
        isa = DNL_ISA_AMX;
    return cap != DNL_ISA_BEST && cap < isa ? cap : isa;
}

DNL_COLD static dnl_op *dnl_new_op(const dnl_options *options, dnl_isa isa)
{
    dnl_arena arena = {options->allocator, NULL, false};
    dnl_op *op = (dnl_op *)dnl_arena_take(&arena, sizeof *op);
    if (!op)
        return NULL;
    op->arena = arena;
    op->slots = DNL_SLOT_DST;
    op->max_batch = op->max_length = DNL_NOT_DYNAMIC;
    op->executor = options->executor;
    op->info = dnl_inspect(NULL);
    op->info.isa = isa;
    return op;
}

DNL_COLD static void dnl_finish_op(dnl_setup *s)
{
    dnl_op *op = s->op;
    dnl_list_conflicts(s);
    op->scratch_bytes = op->operand_scratch + s->stage_scratch;
    if (op->scratch_bytes > 0) {
        op->info.scratch_bytes = (size_t)op->scratch_bytes + DNL_CACHE_LINE - 1;
        if (!s->options->caller_scratch)
            op->scratch = dnl_keep_buffer(s, op->scratch_bytes);
    }
    if (op->scratch_bytes > 0 || op->info.workspace_bytes > 0)
        dnl_list_footprints(s);
    op->info.dst = s->operands[DNL_SLOT_DST].tensor;
    op->info.dst_bytes = (size_t)dnl_extent_of(&op->info.dst).bytes;

    int running = 0;
    for (const dnl_stage *stage = op->stages; stage; stage = stage->next)
        running += stage->constant == DNL_NO_SLOT;
    if (running > 1 + (op->sequel.kernel && op->scratch_bytes == 0))
        op->shortcut.kernel = NULL;
}

/* Follows the recipe on the op's back end. `unusable` is set if generated code cannot be used. */
static bool dnl_follow_recipe(dnl_setup *s, dnl_recipe *recipe, const void *desc,
                              const char **unusable)
{
    dnl_op *op = s->op;
    dnl_backend portable;
    DNL_CLEAR(portable);
    dnl_portable_backend(&portable, dnl_host_cpu(), &op->arena);
    s->backend = &portable;
#if DNL_JIT
    dnl_x86_backend x86;
    dnl_x86_start(&x86, op->info.isa, portable.cpu, &op->arena, &s->temporary);
    if (op->info.isa != DNL_ISA_PORTABLE)
        s->backend = &x86.base;
#endif
    bool valid = recipe(s, desc);
    s->backend = NULL;
    if (valid)
        dnl_finish_op(s);
    if (op->arena.failed || s->temporary.failed)
        return dnl_no_memory(s->error);
    *unusable = NULL;
#if DNL_JIT
    if (valid)
        *unusable = dnl_x86_finish(&x86, &op->pages, &op->info);
#endif
    return valid && !*unusable;
}

DNL_COLD static dnl_op *dnl_create_on(dnl_isa isa, dnl_recipe *recipe, const void *desc,
                                      const dnl_options *options, dnl_error *error,
                                      const char **unusable)
{
    dnl_op *op = dnl_new_op(options, isa);
    dnl_arena temporary = {options->allocator, NULL, false};
    dnl_setup *s = (dnl_setup *)dnl_arena_aligned(&temporary, sizeof *s, DNL_CACHE_LINE);
    bool built = false;
    if (op && s) {
        memset(s, 0, offsetof(dnl_setup, operands));
        s->op = op;
        s->options = options;
        s->workers = (int)dnl_min(dnl_max(options->executor.workers, 1), DNL_MAX_WORKERS);
        s->error = error;
        s->temporary = temporary;
        s->last_stage = &op->stages;
        built = dnl_follow_recipe(s, recipe, desc, unusable);
        for (int slot = DNL_SLOT_FREE; built && slot < op->slots; slot++)
            if (dnl_is_constant(s, slot))
                dnl_pack_constant(op, slot, s->operands[slot].tensor.data);
        temporary = s->temporary;
    } else {
        dnl_no_memory(error);
    }
    dnl_arena_free(temporary);
    if (!built)
        dnl_destroy(op);
    return built ? op : NULL;
}

/* `options` are the descriptor's, or null if it is null. */
DNL_COLD static dnl_op *dnl_create(const char *name, dnl_recipe *recipe, const void *desc,
                                   const dnl_options *options, dnl_error *error)
{
    dnl_error cause;
    dnl_succeed(&cause);
    dnl_op *op = NULL;
    const char *fallback = NULL;
    if (!options) {
        dnl_fail(&cause, DNL_INVALID, "the descriptor is null");
    } else if (dnl_check_options(options, &cause)) {
        dnl_isa isa = dnl_best_isa(dnl_host_cpu(), options->max_isa);
        for (;; isa = isa == DNL_ISA_AMX ? DNL_ISA_AVX512 : DNL_ISA_PORTABLE) {
            const char *unusable = NULL;
            op = dnl_create_on(isa, recipe, desc, options, &cause, &unusable);
            if (!unusable)
                break;
            fallback = unusable;
        }
    }
    if (!op) {
        dnl_fail(error, cause.status, "%s: %.370s", name, cause.message);
        return NULL;
    }
    op->name = name;
    if (fallback) /* otherwise a part of the op may have given a reason */
        op->fallback = fallback;
    dnl_succeed(error);
    return op;
}

#endif

/* ================================================================================================
 * src/ops/mapper.h
 * ============================================================================================= */

/* The stage that runs a lane program on every element: dst = program(A).
 *
 * The dimension along which dst is densest goes in the lanes, a second one makes the kernel's rows,
 * and tasks count through the rest. If A is dense along the rows instead, the kernel transposes. */
#ifndef DNL_OPS_MAPPER_H
#define DNL_OPS_MAPPER_H

enum { DNL_MAP_TASK_ELEMENTS = 16384 }; /* a few microseconds, and within L2 */

typedef struct dnl_mapper {
    dnl_route route;
    dnl_method method;
    dnl_dim rows, cols;
    dnl_space outer;
    int64_t block_rows, block_cols;
    int lanes, workers;
    double cycles_an_element;
    /* For a whole block of columns, and for the last. If the columns are dynamic, these two take
     * vectors and single elements as their rows. */
    dnl_kernel kernels[2];
} dnl_mapper;

typedef struct dnl_map_job {
    const dnl_mapper *mapper;
    const dnl_frame *frame;
    int64_t rows, cols, row_blocks, col_blocks;
} dnl_map_job;

static void dnl_map_task(void *context, int64_t task, int worker)
{
    const dnl_map_job *job = (const dnl_map_job *)context;
    const dnl_mapper *m = job->mapper;
    int64_t col = dnl_next_digit(&task, job->col_blocks) * m->block_cols;
    int64_t row = dnl_next_digit(&task, job->row_blocks) * m->block_rows;
    int64_t cols = dnl_min(m->block_cols, job->cols - col);
    dnl_call call;
    (void)worker;
    dnl_route_slots(call.slot, &m->route, job->frame);
    dnl_move_to_point(call.slot, m->route.slots, &m->outer, task, job->frame);
    dnl_move_along(call.slot, m->route.slots, &m->rows, row);
    dnl_move_along(call.slot, m->route.slots, &m->cols, col);

    if (!m->cols.dynamic) {
        call.rows = dnl_min(m->block_rows, job->rows - row);
        dnl_call_kernel(&m->kernels[cols < m->block_cols], &call);
        return;
    }
    call.rows = cols / m->lanes;
    if (call.rows)
        dnl_call_kernel(&m->kernels[0], &call);
    dnl_move_along(call.slot, m->route.slots, &m->cols, call.rows * m->lanes);
    call.rows = cols % m->lanes;
    if (call.rows)
        dnl_call_kernel(&m->kernels[1], &call);
}

static void dnl_run_mapper(const void *plan, const dnl_frame *frame)
{
    const dnl_mapper *m = (const dnl_mapper *)plan;
    dnl_map_job job = {m, frame, dnl_size_in_run(&m->rows, frame), dnl_size_in_run(&m->cols, frame),
                       0, 0};
    job.row_blocks = dnl_div_up(job.rows, m->block_rows);
    job.col_blocks = dnl_div_up(job.cols, m->block_cols);
    int64_t points = dnl_points(&m->outer, frame);
    int workers =
        dnl_workers_for((double)(points * job.rows * job.cols) * m->cycles_an_element, m->workers);
    dnl_spread(frame, workers, points * job.row_blocks * job.col_blocks, dnl_map_task, &job);
}

/* The dimension with the smallest stride in a slot, other than 0, or -1. */
static int dnl_densest_dim(const dnl_space *space, int slot)
{
    int best = -1;
    for (int i = 0; i < space->rank; i++) {
        int64_t stride = dnl_abs(space->dim[i].stride[slot]);
        if (stride && (best < 0 || stride < dnl_abs(space->dim[best].stride[slot])))
            best = i;
    }
    return best;
}

/* A transposition writes down a block's rows. A square block uses whole cache lines and few pages
 * on both sides. But rows that are a large power of two apart share a few of L1's sets, and the
 * stores stall unless those can hold them all. */
DNL_COLD static int64_t dnl_transposed_rows(int64_t row_stride)
{
    enum { SQUARE = 128, ONE_TILE = 16 };
    return dnl_min(dnl_max(dnl_rows_in_l1(row_stride), ONE_TILE), SQUARE);
}

/* Chooses the dimensions and blocks, and returns the method. */
DNL_COLD static dnl_method dnl_plan_mapper(dnl_mapper *m, dnl_type type)
{
    dnl_space *space = &m->outer;
    m->cols = dnl_remove_dim(space, dnl_densest_dim(space, DNL_SLOT_DST));
    int source = dnl_densest_dim(space, DNL_SLOT_A), size = dnl_type_size(type);
    bool transposes = !m->cols.dynamic && dnl_abs(m->cols.stride[DNL_SLOT_A]) > size &&
                      source >= 0 && space->dim[source].stride[DNL_SLOT_A] == size;
    int rows = transposes ? source : dnl_densest_dim(space, DNL_SLOT_DST);
    m->rows = dnl_remove_dim(space, m->cols.dynamic ? -1 : rows);

    int64_t height = transposes ? dnl_transposed_rows(m->rows.stride[DNL_SLOT_DST]) : 1;
    int64_t width = dnl_round_up(DNL_MAP_TASK_ELEMENTS / dnl_min(m->rows.size, height), 16);
    m->block_cols = dnl_min(m->cols.size, width);
    m->block_rows = dnl_div_up(DNL_MAP_TASK_ELEMENTS, m->block_cols);
    m->block_rows =
        dnl_min(m->rows.size, transposes ? dnl_round_up(m->block_rows, 16) : m->block_rows);
    return transposes ? DNL_METHOD_TRANSPOSE : DNL_METHOD_MAP;
}

DNL_COLD static void dnl_build_map_kernels(dnl_setup *s, dnl_mapper *m, dnl_kernel_desc *desc)
{
    for (int last = 0; last < 2; last++) {
        desc->rows = m->block_rows;
        desc->cols = last ? m->cols.size % m->block_cols : m->block_cols;
        if (m->cols.dynamic) {
            desc->rows = m->block_cols;
            desc->cols = last ? 1 : m->lanes;
            for (int slot = 0; slot < DNL_MAX_SLOTS; slot++)
                desc->layout[slot].row = desc->layout[slot].col * desc->cols;
        } else if (!m->rows.dynamic && m->rows.size % m->block_rows == 0) {
            desc->row_counts = DNL_ROWS_EXACT;
        }
        if (desc->cols > 0)
            s->backend->build(s->backend, desc, &m->kernels[last]);
    }
}

/* Appends to a program whatever turns an element of A, as it was loaded, into a stored result. */
typedef void dnl_map_body(dnl_program *p, dnl_value element, const void *context);

typedef struct dnl_map_program {
    dnl_type type; /* of A */
    dnl_map_body *body;
    const void *context;
} dnl_map_program;

static dnl_program dnl_write_map_program(dnl_setup *s, dnl_map_program map, bool transposes)
{
    dnl_program program = dnl_new_program(s);
    dnl_value element = transposes ? dnl_lane_input(&program)
                                   : dnl_lane_load(&program, dnl_place_of(DNL_SLOT_A, map.type));
    map.body(&program, element, map.context);
    return program;
}

/* Returns null if there is nothing to do. */
DNL_COLD static const dnl_mapper *dnl_build_mapper(dnl_setup *s, dnl_space *space, dnl_route route,
                                                   dnl_map_program map)
{
    dnl_mapper *m = dnl_simplify(space) ? (dnl_mapper *)dnl_keep(s, sizeof *m) : NULL;
    if (!m)
        return NULL;
    m->route = route;
    m->outer = *space;
    m->lanes = s->backend->lanes;
    m->workers = route.constant == DNL_NO_SLOT ? s->workers : 1;
    m->method = dnl_plan_mapper(m, map.type);

    dnl_program program = dnl_write_map_program(s, map, m->method == DNL_METHOD_TRANSPOSE);
    m->cycles_an_element = (2 + dnl_cycles_a_lane_step * program.count) / m->lanes;
    dnl_kernel_desc desc;
    dnl_describe_kernel(&desc, m->method, &m->rows, &m->cols, &program);
    desc.format.a = map.type;
    dnl_build_map_kernels(s, m, &desc);
    return m;
}

DNL_COLD static void dnl_add_mapper(dnl_setup *s, dnl_space *space, dnl_route route,
                                    dnl_map_program map)
{
    const dnl_mapper *m = dnl_build_mapper(s, space, route, map);
    if (!m)
        return;
    bool transposes = m->method == DNL_METHOD_TRANSPOSE;
    int64_t tasks = dnl_points(&m->outer, NULL) * dnl_div_up(m->rows.size, m->block_rows) *
                    dnl_div_up(m->cols.size, m->block_cols);
    if (tasks == 1 && !m->cols.dynamic)
        dnl_add_single_call(s, m->kernels, route, &m->rows);
    else
        dnl_add_stage(s, dnl_run_mapper, m, route.constant, 0);
    if (route.dst != DNL_SLOT_DST)
        return;

    dnl_info *info = &s->op->info;
    info->algorithm = transposes ? "transpose" : "map";
    info->mr = transposes ? m->lanes : 1;
    info->nr = m->lanes;
    info->mc = m->block_rows;
    info->nc = m->block_cols;
    info->splits = 1;
    info->tasks = tasks;
}

#endif

/* ================================================================================================
 * src/ops/operands.h
 * ============================================================================================= */

/* The tensors around a sum: dst, and the zero points, scales, bias and post-ops on the way to it.
 * This checks them and gives them slots. */
#ifndef DNL_OPS_OPERANDS_H
#define DNL_OPS_OPERANDS_H

/* The operands that an epilogue may have. Each is a slot, or 0 if it is left out. */
typedef struct dnl_output {
    const dnl_setup *setup;
    dnl_type type;     /* of dst */
    dnl_type sum_type; /* of what goes in: s32 or f32, or any type in a map */
    bool of_bf16;      /* the sum is a bf16 product, which may treat subnormals as zero */
    int bias;
    int src_scale, src_zero, weights_scale, weights_zero, dst_scale, dst_zero;
    const dnl_post *post[DNL_MAX_POST]; /* null where there is none */
    int post_operand[DNL_MAX_POST];

    /* A program that makes several outputs has this one at `step` along the dimension `along`. */
    const dnl_dim *along;
    int64_t step;

    /* For products of integers. The kernel multiplies src + src_shift by the weights. */
    int src_shift;
    int64_t depth;              /* the products in each sum */
    int src_sums, weights_sums; /* each factor alone, summed along k */
} dnl_output;

DNL_COLD static dnl_output dnl_plain_output(const dnl_setup *s, dnl_type sum_type, dnl_type type)
{
    dnl_output output;
    DNL_CLEAR(output);
    output.setup = s;
    output.sum_type = sum_type;
    output.type = type;
    return output;
}

/* Completes a descriptor's output. `expected` has the right shape and the default type. */
DNL_COLD static bool dnl_infer_output(dnl_setup *s, const dnl_tensor *given,
                                      const dnl_tensor *expected, const char *name,
                                      dnl_tensor *result)
{
    *result = *expected;
    if (dnl_is_given(given)) {
        if (!dnl_check_tensor(given, name, s->error))
            return false;
        if (given->rank > 0 && !dnl_same_shape(given, expected))
            return DNL_REFUSE(s, "%s has shape %s, but the result has shape %s", name,
                              dnl_shape_text(given).text, dnl_shape_text(expected).text);
        if (given->data)
            return DNL_REFUSE(s, "%s cannot be a constant", name);
        *result = given->rank > 0 ? *given : *expected;
        result->type = given->type;
    }
    if (!dnl_check_tensor(result, name, s->error))
        return false;
    *result = dnl_explicit(*result);
    return true;
}

/* Gives a checked tensor that the op writes its slot. The first one is DNL_SLOT_DST. */
DNL_COLD static bool dnl_add_written(dnl_setup *s, const dnl_tensor *tensor, const char *name,
                                     int field, int *slot)
{
    dnl_tensor live = dnl_explicit(*tensor);
    live.data = NULL;
    live.constant = false;
    if (!dnl_has_distinct_elements(&live))
        return DNL_REFUSE(s, "%s has overlapping elements: shape %s, strides %s", name,
                          dnl_shape_text(&live).text, dnl_list_text(live.strides, live.rank).text);
    *slot = dnl_add_tensor(s, &live, field);
    s->operands[*slot].output = true;
    return true;
}

static void dnl_store_unchanged(dnl_program *p, dnl_value element, const void *type)
{
    dnl_lane_store(p, dnl_place_of(DNL_SLOT_DST, *(const dnl_type *)type), element);
}

/* Adds the stage that copies a constant densely, with room after it for a padded load. */
DNL_COLD static void dnl_copy_constant(dnl_setup *s, int slot)
{
    dnl_operand *operand = &s->operands[slot];
    dnl_tensor *held = &operand->held;
    for (int i = 0; i < held->rank; i++) {
        held->shape[i] = held->strides[i] ? held->shape[i] : 1;
        held->strides[i] = 0;
    }
    *held = dnl_explicit(*held);
    s->op->bindings[slot].memory = dnl_keep_buffer(s, dnl_extent_of(held).bytes + DNL_CACHE_LINE);

    dnl_space space;
    dnl_start_space(&space, held);
    dnl_attach(&space, held->rank, DNL_SLOT_A, &operand->tensor);
    dnl_route route = {DNL_SLOT_NEW, DNL_SLOT_NEW, slot, DNL_SLOT_FREE, slot};
    dnl_map_program copy = {held->type, dnl_store_unchanged, &held->type};
    dnl_add_mapper(s, &space, route, copy);
}

static bool dnl_check_broadcast(dnl_setup *s, const dnl_tensor *tensor, const char *name,
                                const dnl_tensor *target)
{
    return dnl_broadcasts_to(tensor, target) ||
           DNL_REFUSE(s, "%s has shape %s, which does not broadcast to %s", name,
                      dnl_shape_text(tensor).text, dnl_shape_text(target).text);
}

/* Gives a slot to a tensor that is read element by element beside dst, if the tensor is there. */
DNL_COLD static bool dnl_add_operand(dnl_setup *s, const dnl_tensor *tensor, const char *name,
                                     int field, int *slot)
{
    const dnl_tensor *dst = &s->operands[DNL_SLOT_DST].tensor;
    if (!dnl_is_given(tensor))
        return true;
    if (!dnl_check_tensor(tensor, name, s->error) || !dnl_check_broadcast(s, tensor, name, dst))
        return false;
    *slot = dnl_add_tensor(s, tensor, field);
    s->operands[*slot].elementwise = true;
    if (dnl_is_constant(s, *slot))
        dnl_copy_constant(s, *slot);
    return true;
}

static bool dnl_add_bias(dnl_setup *s, const dnl_tensor *bias, dnl_output *out)
{
    if (!dnl_is_given(bias)) {
        dnl_add_absent(s, DNL_FIELD(bias));
        return true;
    }
    if (!dnl_add_operand(s, bias, "bias", DNL_FIELD(bias), &out->bias))
        return false;
    if (dnl_is_integer(bias->type) && out->sum_type != DNL_S32)
        return DNL_REFUSE(s, "bias has type %s, which needs an integer src",
                          dnl_type_name(bias->type));
    return true;
}

/* What to write in place of a forward activation. Some are more likely meant for the gradient. */
static const char *dnl_backward_advice(dnl_post_kind kind)
{
    switch (kind) {
    case DNL_LINEAR: return "to scale the gradient, use dnl_binary with DNL_MUL";
    case DNL_CLIP:
        return "to clip the gradient, use dnl_binary with DNL_MIN and DNL_MAX, and to go back "
               "through a clip, dnl_derivative";
    case DNL_ROUND: return "it has no derivative, so leave it out";
    default: return "use dnl_derivative";
    }
}

DNL_COLD static bool dnl_add_post_ops(dnl_setup *s, const dnl_post *chain, bool backward,
                                      dnl_output *out)
{
    for (int i = 0; i < DNL_MAX_POST; i++) {
        const dnl_post *post = &chain[i];
        if (!dnl_check_post(post, i, s->error))
            return false;
        if (post->kind == DNL_NO_POST)
            continue;
        if (backward && dnl_post_is_activation(post))
            return DNL_REFUSE(s, "post[%d]: a backward pass cannot apply %s; %s", i,
                              dnl_post_name(post->kind), dnl_backward_advice(post->kind));
        if (post->kind == DNL_SUM && post->sum_type != DNL_NO_TYPE &&
            dnl_type_size(post->sum_type) != dnl_type_size(out->type))
            return DNL_REFUSE(s, "post[%d]: sum cannot read a dst of type %s as %s", i,
                              dnl_type_name(out->type), dnl_type_name(post->sum_type));
        char name[] = "post[0].operand";
        name[5] = (char)('0' + i);
        if (!dnl_add_operand(s, &post->operand, name, DNL_FIELD(post) + i * (int)sizeof(void *),
                             &out->post_operand[i]))
            return false;
        out->post[i] = post->kind == DNL_SUM && post->alpha == 0 ? NULL : post;
    }
    return true;
}

/* `src` and `weights` are the types of those tensors, or DNL_NO_TYPE if the op has none. */
DNL_COLD static bool dnl_add_quantization(dnl_setup *s, const dnl_quantization *q, dnl_type src,
                                          dnl_type weights, dnl_output *out)
{
    const struct {
        const dnl_tensor *tensor;
        const char *name;
        int field, *slot;
        dnl_type owner;
    } table[] = {
        {&q->src_scale, "src_scale", DNL_FIELD(src_scale), &out->src_scale, src},
        {&q->src_zero_point, "src_zero_point", DNL_FIELD(src_zero_point), &out->src_zero, src},
        {&q->weights_scale, "weights_scale", DNL_FIELD(weights_scale), &out->weights_scale,
         weights},
        {&q->weights_zero_point, "weights_zero_point", DNL_FIELD(weights_zero_point),
         &out->weights_zero, weights},
        {&q->dst_scale, "dst_scale", DNL_FIELD(dst_scale), &out->dst_scale, out->type},
        {&q->dst_zero_point, "dst_zero_point", DNL_FIELD(dst_zero_point), &out->dst_zero,
         out->type},
    };
    for (int i = 0; i < DNL_COUNT(table); i++) {
        const dnl_tensor *tensor = table[i].tensor;
        bool is_zero_point = i % 2;
        if (!dnl_is_given(tensor)) {
            /* A backward pass, which has no src, may share the arguments of a quantized one. */
            s->op->undeclared |= src == DNL_NO_TYPE ? 0 : 1u << i;
            continue;
        }
        if (table[i].owner == DNL_NO_TYPE)
            return DNL_REFUSE(s, "%s has no meaning for this op", table[i].name);
        if (!dnl_add_operand(s, tensor, table[i].name, table[i].field, table[i].slot))
            return false;
        if (is_zero_point ? !dnl_is_integer(tensor->type) : tensor->type != DNL_F32)
            return DNL_REFUSE(s, "%s has type %s, but must be %s", table[i].name,
                              dnl_type_name(tensor->type), is_zero_point ? "s32, s8 or u8" : "f32");
        if (table[i].slot == &out->weights_zero && !dnl_is_integer(src))
            return DNL_REFUSE(s, "weights_zero_point needs an integer src, not %s",
                              dnl_type_name(src));
        if (is_zero_point && !dnl_is_integer(table[i].owner))
            return DNL_REFUSE(s, "%s is for integers, but its tensor has type %s", table[i].name,
                              dnl_type_name(table[i].owner));
    }
    return true;
}

DNL_COLD static bool dnl_has_scales(const dnl_quantization *q)
{
    return dnl_is_given(&q->src_scale) || dnl_is_given(&q->weights_scale) ||
           dnl_is_given(&q->dst_scale);
}

/* Adds the strides of every such operand to the space's first `rank` dimensions, which
 * are dst's. */
DNL_COLD static void dnl_attach_operands(const dnl_setup *s, dnl_space *space, int rank)
{
    for (int slot = DNL_SLOT_FREE; slot < s->op->slots; slot++)
        if (s->operands[slot].elementwise)
            dnl_attach(space, rank, slot, &s->operands[slot].held);
}

/* Lets a kernel read whole vectors from the operands that the op keeps itself. */
DNL_COLD static void dnl_pad_constant_operands(const dnl_setup *s, dnl_kernel_desc *desc)
{
    for (int slot = DNL_SLOT_FREE; slot < s->op->slots; slot++)
        desc->layout[slot].padded =
            dnl_is_constant(s, slot) && s->operands[slot].elementwise &&
            desc->layout[slot].col == dnl_type_size(s->operands[slot].held.type);
}

#endif

/* ================================================================================================
 * src/ops/output.h
 * ============================================================================================= */

/* Everything between a sum and dst as one lane program: zero points, scales, bias, post-ops and the
 * final conversion. */
#ifndef DNL_OPS_OUTPUT_H
#define DNL_OPS_OUTPUT_H

static dnl_place dnl_output_place(const dnl_output *out, int slot, dnl_type type)
{
    dnl_place place = {slot, type, out->step ? out->step * out->along->stride[slot] : 0};
    return place;
}

static dnl_value dnl_load_operand(dnl_program *p, const dnl_output *out, int slot)
{
    return dnl_lane_load(p, dnl_output_place(out, slot, out->setup->operands[slot].held.type));
}

static dnl_value dnl_load_real(dnl_program *p, const dnl_output *out, int slot)
{
    return dnl_lane_widen(p, out->setup->operands[slot].held.type, dnl_load_operand(p, out, slot));
}

static dnl_value dnl_with_operand(dnl_program *p, const dnl_output *out, dnl_lane_op op,
                                  dnl_value x, int slot)
{
    return slot ? dnl_lane_binary(p, op, x, dnl_load_real(p, out, slot)) : x;
}

/* From the sum of (a + shift) * b to that of (a - za) * (b - zb), which is less by
 *
 *     (za + shift) * sum(b)  +  zb * (sum(a) - depth * za) */
DNL_COLD static dnl_value dnl_remove_zero_points(dnl_program *p, const dnl_output *out, dnl_value x)
{
    if (out->weights_sums) {
        dnl_value zero = out->src_zero ? dnl_load_operand(p, out, out->src_zero) : DNL_NO_VALUE;
        if (out->src_shift) {
            dnl_value shift = dnl_lane_bits(p, (uint32_t)out->src_shift);
            zero = out->src_zero ? dnl_lane_binary(p, DNL_LANE_IADD, zero, shift) : shift;
        }
        zero = dnl_lane_binary(p, DNL_LANE_IMUL, zero, dnl_load_operand(p, out, out->weights_sums));
        x = dnl_lane_binary(p, DNL_LANE_ISUB, x, zero);
    }
    if (out->src_sums) {
        dnl_value sum = dnl_load_operand(p, out, out->src_sums);
        if (out->src_zero) {
            dnl_value depth = dnl_lane_bits(p, (uint32_t)out->depth);
            depth =
                dnl_lane_binary(p, DNL_LANE_IMUL, depth, dnl_load_operand(p, out, out->src_zero));
            sum = dnl_lane_binary(p, DNL_LANE_ISUB, sum, depth);
        }
        sum = dnl_lane_binary(p, DNL_LANE_IMUL, sum, dnl_load_operand(p, out, out->weights_zero));
        x = dnl_lane_binary(p, DNL_LANE_ISUB, x, sum);
    }
    return x;
}

/* A bias's gradient shares the post-ops of the weights', whose sum_type may be of another size. */
static dnl_type dnl_summed_type(const dnl_output *out, const dnl_post *sum)
{
    return dnl_type_size(sum->sum_type) == dnl_type_size(out->type) ? sum->sum_type : out->type;
}

static dnl_value dnl_apply_post_ops(dnl_program *p, const dnl_output *out, dnl_value x)
{
    for (int i = 0; i < DNL_MAX_POST; i++) {
        const dnl_post *post = out->post[i];
        dnl_value operand = DNL_NO_VALUE;
        if (!post)
            continue;
        if (post->kind == DNL_SUM) {
            dnl_type type = dnl_summed_type(out, post);
            dnl_value old = dnl_lane_load(p, dnl_output_place(out, DNL_SLOT_DST, type));
            operand = dnl_lane_widen(p, type, old);
        } else if (out->post_operand[i]) {
            operand = dnl_load_real(p, out, out->post_operand[i]);
        }
        x = dnl_lane_post(p, post, x, operand);
    }
    return x;
}

/* Whether anything calls for the sum as a float. If not, its bits may go straight to dst. */
DNL_COLD static bool dnl_needs_floats(const dnl_output *out)
{
    for (int i = 0; i < DNL_MAX_POST; i++)
        if (out->post[i])
            return true;
    return out->sum_type != out->type || out->src_scale || out->weights_scale || out->dst_scale ||
           (out->dst_zero && out->type != DNL_S32);
}

/* If the sums can start from the bias, saving an addition, takes it out and returns its slot. */
static int dnl_take_seed(dnl_output *out)
{
    int slot = out->bias;
    bool scaled_first = out->sum_type == DNL_F32 && (out->src_scale || out->weights_scale);
    if (!slot || out->setup->operands[slot].held.type != out->sum_type || scaled_first)
        return 0;
    out->bias = 0;
    return slot;
}

/* Appends the whole way from the sum `x` to the store. */
DNL_COLD static void dnl_write_output(dnl_program *p, const dnl_output *out, dnl_value x)
{
    bool integer_bias = out->bias && dnl_is_integer(out->setup->operands[out->bias].held.type);
    if (out->sum_type == DNL_S32)
        x = dnl_remove_zero_points(p, out, x);
    if (integer_bias)
        x = dnl_lane_binary(p, DNL_LANE_IADD, x, dnl_load_operand(p, out, out->bias));

    bool rounds = out->of_bf16 && out->type == DNL_BF16 && out->setup->backend->rounds_bf16;
    if (dnl_needs_floats(out) || (out->bias && !integer_bias)) {
        x = dnl_lane_widen(p, out->sum_type, x);
        x = dnl_with_operand(p, out, DNL_LANE_MUL, x, out->src_scale);
        x = dnl_with_operand(p, out, DNL_LANE_MUL, x, out->weights_scale);
        x = dnl_with_operand(p, out, DNL_LANE_ADD, x, integer_bias ? 0 : out->bias);
        x = dnl_apply_post_ops(p, out, x);
        x = dnl_with_operand(p, out, DNL_LANE_DIV, x, out->dst_scale);
        if (out->dst_zero)
            x = dnl_with_operand(p, out, DNL_LANE_ADD, dnl_lane_unary(p, DNL_LANE_ROUND, x),
                                 out->dst_zero);
        x = rounds ? x : dnl_lane_narrow(p, out->type, x);
    } else if (out->dst_zero) {
        x = dnl_lane_binary(p, DNL_LANE_IADD, x, dnl_load_operand(p, out, out->dst_zero));
    }
    dnl_type stored = rounds ? DNL_ROUNDED_BF16 : out->type;
    dnl_lane_store(p, dnl_output_place(out, DNL_SLOT_DST, stored), x);
}

/* The output alone, from a kernel's input. */
static dnl_program dnl_output_program(dnl_setup *s, const dnl_output *out)
{
    dnl_program program = dnl_new_program(s);
    dnl_write_output(&program, out, dnl_lane_input(&program));
    return program;
}

/* Makes the output a product kernel's epilogue, which it writes into `program`. */
static void dnl_use_output(dnl_setup *s, dnl_kernel_desc *desc, const dnl_tile *tile,
                           dnl_output out, dnl_program *program)
{
    desc->seed = tile->seeds ? dnl_take_seed(&out) : 0;
    *program = dnl_output_program(s, &out);
    desc->program = program;
    dnl_pad_constant_operands(s, desc);
}

#endif

/* ================================================================================================
 * src/ops/pack.h
 * ============================================================================================= */

/* Pack: copies a block of one factor of a product into the type and layout that a kernel wants.
 *
 * A factor has lines (A's rows, or B's columns) that run along k. There are two layouts:
 *
 *     lines, k adjacent          panels of `width` lines, here with groups of 2
 *     | 0a 0b 0c 0d ... |        | 0a 0b  1a 1b  2a 2b |  | 3a 3b  4a 4b  5a 5b |
 *     | 1a 1b 1c 1d ... |        | 0c 0d  1c 1d  2c 2d |  | 3c 3d  4c 4d  5c 5d |
 *
 * Either is a map kernel, which transposes if the source runs the other way. Both pad
 * with zeros. */
#ifndef DNL_OPS_PACK_H
#define DNL_OPS_PACK_H

enum { DNL_MAX_GROUP = 4, DNL_JOINED_LINES = 16 };

/* Where a factor's elements are. */
typedef struct dnl_view {
    dnl_type type;
    int group;
    int64_t line; /* bytes from one line to the next, within a panel */
    int64_t k;    /* bytes from one group to the next */
    int64_t leap; /* bytes for each line, in a move over whole panels */
} dnl_view;

static inline dnl_view dnl_view_of(dnl_type type, int64_t line, int64_t k)
{
    dnl_view view = {type, 1, line, k, line};
    return view;
}

/* A user's factor, as a kernel that takes groups along k reads it in place. */
static inline dnl_view dnl_view_in_groups(dnl_view view, int group)
{
    view.group = group;
    view.k *= group;
    return view;
}

/* k / group, without a division: a group is 1, 2 or 4. */
static inline int64_t dnl_whole_groups(int64_t k, int group)
{
    return k >> group / 2;
}

static inline int64_t dnl_view_offset(const dnl_view *view, int64_t line, int64_t k)
{
    return line * view->leap + dnl_whole_groups(k, view->group) * view->k;
}

typedef struct dnl_packer {
    dnl_view from, to;
    int width;        /* of a panel, or 0 for lines */
    int64_t lines, k; /* in the whole factor */
    int granule;      /* a block is padded along k to a multiple of this */
    int64_t block_k;  /* a block has this much of k, or what is left at the end */
    bool any_k;       /* panels only: it may have any amount less */
    bool by_groups;   /* lines only: a lane moves a whole group, not one element */
    /* Lines only, of whole groups and in one block: they are short and have no gaps, here or in the
     * source, so a row of a kernel takes DNL_JOINED_LINES of them. The last kernel takes one. */
    bool joined;
    /* [is the last block of lines, or the last panel][the size of a group cut short] */
    dnl_kernel kernels[2][DNL_MAX_GROUP];
} dnl_packer;

/* Whether a word of several elements can be converted all at once. */
static inline bool dnl_moves_as_bits(dnl_type from, dnl_type to)
{
    return from == to || (dnl_is_int8(from) && dnl_is_int8(to));
}

/* Fills in `to`, for a packer that has everything before it. */
DNL_COLD static void dnl_lay_out_pack(dnl_packer *p, dnl_type type, int group, int lanes)
{
    int64_t group_bytes = (int64_t)group * dnl_type_size(type);
    int64_t groups = dnl_round_up(p->block_k, p->granule) / group;
    dnl_view to = {type, group, group_bytes, group_bytes, groups * group_bytes};
    if (p->width) {
        to.k = dnl_round_up(p->width, lanes) * group_bytes;
        to.leap = dnl_div_up(groups * to.k, p->width);
    } else if (p->joined) {
        to.line = to.leap = groups * group_bytes;
    } else {
        /* An odd number of cache lines puts neighbours in different sets. Long lines are streamed
         * once, and do better on whole pages. */
        int64_t bytes = dnl_round_up(groups * group, lanes) * dnl_type_size(type);
        to.line = to.leap =
            bytes > 8192 ? dnl_round_up(bytes, DNL_CACHE_LINE) : dnl_odd_lines(bytes);
    }
    p->to = to;
    p->by_groups = !p->width && group > 1 && group_bytes == 4 &&
                   dnl_moves_as_bits(p->from.type, type) && p->from.k == dnl_type_size(type);
}

static inline int64_t dnl_packed_bytes(const dnl_packer *p, int64_t lines)
{
    return dnl_round_up(dnl_round_up(lines, dnl_max(p->width, 1)) * p->to.leap, DNL_CACHE_LINE);
}

/* The kernels pad k to a whole group, or to a whole vector. A matrix unit wants more. */
static void dnl_pad_to_granule(const dnl_packer *p, char *to, int64_t lines, int64_t k)
{
    int64_t used = dnl_div_up(k, p->to.group) * p->to.k;
    int64_t padded = dnl_round_up(k, p->granule) / p->to.group * p->to.k;
    for (int64_t line = 0; line < lines && padded > used; line += dnl_max(p->width, 1))
        memset(to + line * p->to.leap + used, 0, (size_t)(padded - used));
}

static void dnl_pack_joined(const dnl_packer *p, const char *from, char *to, int64_t lines)
{
    for (int64_t last = 0, done = 0; done < lines; last++) {
        dnl_call call;
        call.slot[DNL_SLOT_A] = (char *)from + done * p->from.line;
        call.slot[DNL_SLOT_DST] = to + done * p->to.line;
        call.rows = last ? lines - done : lines / DNL_JOINED_LINES;
        if (call.rows)
            dnl_call_kernel(&p->kernels[last][0], &call);
        done += last ? call.rows : call.rows * DNL_JOINED_LINES;
    }
}

static inline void dnl_pack(const dnl_packer *p, const char *from, char *to, int64_t lines,
                            int64_t k)
{
    if (p->joined) {
        dnl_pack_joined(p, from, to, lines);
        return;
    }
    if (p->granule > p->to.group)
        dnl_pad_to_granule(p, to, lines, k);
    int64_t groups = dnl_whole_groups(k, p->to.group);
    int64_t rest = p->width || p->by_groups ? k & (p->to.group - 1) : 0;
    for (int64_t line = 0; line < lines; line += p->width ? p->width : lines) {
        const dnl_kernel *kernels = p->kernels[p->width ? lines - line < p->width : k < p->block_k];
        dnl_call call;
        call.slot[DNL_SLOT_A] = (char *)from + line * p->from.line;
        call.slot[DNL_SLOT_DST] = to + line * p->to.leap;
        call.rows = p->width ? groups : lines;
        if (k > rest)
            dnl_call_kernel(&kernels[0], &call);
        if (rest) {
            call.slot[DNL_SLOT_A] += (k - rest) * p->from.k;
            call.slot[DNL_SLOT_DST] += groups * p->to.k;
            call.rows = p->width ? 1 : lines;
            dnl_call_kernel(&kernels[rest], &call);
        }
    }
}

/* ---- Building the kernels -------------------------------------------------------------------- */

/* A type of the given size that loads without a sign. */
static dnl_type dnl_bits_type(int size)
{
    return size == 1 ? DNL_U8 : size == 2 ? DNL_BF16 : DNL_S32;
}

/* Between s8 and u8 this adds or subtracts 128, which the product must take out again. */
static dnl_value dnl_lane_repack(dnl_program *p, dnl_type from, dnl_type to, dnl_value x)
{
    if (from == to || to == DNL_S16)
        return x;
    if (dnl_is_int8(to))
        return dnl_lane_with_bits(p, DNL_LANE_XOR, x, 0x80);
    return dnl_lane_narrow(p, to, dnl_lane_widen(p, from, x));
}

static inline int dnl_shift_between(dnl_type from, dnl_type to)
{
    return !dnl_is_int8(to) || from == to ? 0 : to == DNL_U8 ? 128 : -128;
}

/* Converts `count` neighbours along k and stores them as one group. They come as one word from a
 * transposition or by groups, and are otherwise loaded one by one. */
DNL_COLD static void dnl_write_pack_program(dnl_program *p, const dnl_packer *packer,
                                            bool transposes, int group, int count)
{
    dnl_type from = packer->from.type, to = packer->to.type;
    int size = dnl_type_size(to);
    dnl_value word = transposes ? dnl_lane_input(p) : DNL_NO_VALUE, joined = word;
    if (!transposes && packer->by_groups && count == group)
        joined = dnl_lane_load(p, dnl_place_of(DNL_SLOT_A, DNL_S32));
    if (joined != DNL_NO_VALUE && dnl_moves_as_bits(from, to)) {
        count = 0;
        joined = from == to ? joined : dnl_lane_with_bits(p, DNL_LANE_XOR, joined, 0x80808080);
    }
    for (int i = 0; i < count; i++) {
        dnl_type loaded = dnl_is_int8(to) ? DNL_U8 : from;
        dnl_place place = {DNL_SLOT_A, loaded, i * packer->from.k};
        dnl_value x = !transposes ? dnl_lane_load(p, place)
                      : group > 1 ? dnl_lane_field(p, word, loaded, i)
                                  : word;
        x = dnl_lane_repack(p, from, to, x);
        if (group > 1 && to == DNL_S16 && i == 0)
            x = dnl_lane_with_bits(p, DNL_LANE_AND, x, 0xFFFF);
        joined = i > 0 ? dnl_lane_join(p, joined, x, to, i) : x;
    }
    dnl_lane_store(p, dnl_place_of(DNL_SLOT_DST, dnl_bits_type(group * size)), joined);
}

/* `desc` has the kernel's size and layouts. */
static void dnl_build_pack_kernel(dnl_backend *backend, const dnl_packer *p, dnl_kernel_desc *desc,
                                  int group, int count, dnl_kernel *kernel)
{
    const dnl_layout *from = &desc->layout[DNL_SLOT_A];
    int size = dnl_type_size(p->from.type), word = group * size;
    bool transposes =
        from->row == word && from->col != size && word <= 4 && count == group && !p->by_groups;
    dnl_step steps[128];
    dnl_program program = dnl_program_in(steps, DNL_COUNT(steps));
    dnl_write_pack_program(&program, p, transposes, group, count);
    desc->method = transposes ? DNL_METHOD_TRANSPOSE : DNL_METHOD_MAP;
    desc->format.a = group > 1 ? dnl_bits_type(word) : p->from.type;
    desc->program = &program;
    if (desc->rows > 0 && desc->cols > 0)
        backend->build(backend, desc, kernel);
    desc->program = NULL;
}

DNL_COLD static void dnl_build_line_packer(dnl_backend *backend, dnl_packer *p,
                                           dnl_kernel_desc *desc)
{
    int group = p->by_groups ? p->to.group : 1;
    dnl_layout from = {p->from.line, p->from.k * group, false};
    dnl_layout to = {p->to.line, (int64_t)dnl_type_size(p->to.type) * group, true};
    desc->rows = p->lines;
    desc->layout[DNL_SLOT_A] = from;
    desc->layout[DNL_SLOT_DST] = to;
    for (int last = 0; last < 2; last++) {
        int64_t k = last ? p->k % p->block_k : p->block_k;
        if (p->joined) {
            int64_t lines = last ? 1 : DNL_JOINED_LINES;
            k = p->k * lines;
            desc->rows = last ? DNL_JOINED_LINES - 1 : p->lines / lines;
            desc->layout[DNL_SLOT_A].row = from.row * lines;
            desc->layout[DNL_SLOT_DST].row = to.row * lines;
        }
        int rest = (int)(k % group);
        desc->cols = k / group;
        desc->layout[DNL_SLOT_DST].padded = !p->joined;
        dnl_build_pack_kernel(backend, p, desc, group, group, &p->kernels[last][0]);
        desc->cols = rest > 0;
        desc->layout[DNL_SLOT_DST].padded = false;
        dnl_build_pack_kernel(backend, p, desc, group, rest, &p->kernels[last][rest]);
    }
}

DNL_COLD static void dnl_build_panel_packer(dnl_backend *backend, dnl_packer *p,
                                            dnl_kernel_desc *desc)
{
    int group = p->to.group;
    dnl_layout from = {p->from.k * group, p->from.line, false}, to = {p->to.k, p->to.line, true};
    desc->layout[DNL_SLOT_A] = from;
    desc->layout[DNL_SLOT_DST] = to;
    for (int last = 0; last < 2; last++) {
        desc->cols = last ? p->lines % p->width : p->lines >= p->width ? p->width : 0;
        for (int rest = 0; rest < group; rest++) {
            bool exact = rest || (!p->any_k && p->k % p->block_k == 0);
            desc->rows = rest ? 1 : p->block_k / group;
            desc->row_counts = exact ? DNL_ROWS_EXACT : DNL_ROWS_ANY;
            if (rest == 0 || p->any_k || rest == p->k % group)
                dnl_build_pack_kernel(backend, p, desc, group, rest ? rest : group,
                                      &p->kernels[last][rest]);
        }
    }
}

DNL_COLD static void dnl_build_packer(dnl_backend *backend, dnl_packer *p)
{
    dnl_kernel_desc desc;
    DNL_CLEAR(desc);
    (p->width ? dnl_build_panel_packer : dnl_build_line_packer)(backend, p, &desc);
}

#endif

/* ================================================================================================
 * src/ops/regions.h
 * ============================================================================================= */

/* Describes memory for a kernel to prefetch. */
#ifndef DNL_OPS_REGIONS_H
#define DNL_OPS_REGIONS_H

/* The memory of a block of a view. It has no rows if the elements are scattered. */
static dnl_region dnl_region_in(const dnl_view *view, const char *start, int64_t lines, int64_t k)
{
    int64_t groups = dnl_div_up(k, view->group),
            size = (int64_t)view->group * dnl_type_size(view->type);
    dnl_region along_k = {start, groups * size, view->line, lines};
    dnl_region along_lines = {start, lines * size, view->k, view->line == size ? groups : 0};
    dnl_region region = view->k == size ? along_k : along_lines;
    if (region.row_bytes == region.stride && region.rows > 0) {
        region.row_bytes *= region.rows;
        region.rows = 1;
    }
    return region;
}

/* The parts from `first` to `end`, of a region cut into `parts`. */
static inline dnl_region dnl_parts_of_region(dnl_region region, int64_t first, int64_t end,
                                             int64_t parts)
{
    bool by_rows = region.rows >= parts;
    int64_t *extent = by_rows ? &region.rows : &region.row_bytes;
    int64_t start = *extent * first / parts;
    region.start += start * (by_rows ? region.stride : 1);
    *extent = *extent * end / parts - start;
    return region;
}

#endif

/* ================================================================================================
 * src/ops/plan.h
 * ============================================================================================= */

/* The first half of planning a product: its method and register tile, and how each factor reaches
 * the kernel. It is a pure function of the shape and the machine, by estimated cycles. */
#ifndef DNL_OPS_PLAN_H
#define DNL_OPS_PLAN_H

typedef struct dnl_factor {
    dnl_view view;
    bool constant;
} dnl_factor;

typedef struct dnl_problem {
    int64_t m, n, k;
    /* The points of the other dimensions: independent ones, and summed ones. */
    int64_t batch, k_batch;
    dnl_factor a, b;
    int dst_size;    /* bytes in an element of dst */
    int64_t dst_row; /* and from one of its rows to the next */
    /* The epilogue's operands, dst among them, whose columns are not adjacent, and whose rows. */
    int strided_operands, strided_down;
    bool woven; /* in all of them, each column starts where the last one ends */
    int epilogue_steps;
    bool any_m, any_k, may_narrow, may_shift, ungrouped; /* as in dnl_product */
    bool may_regroup; /* kernels may be left to fill the last group of k, and to interleave B */
} dnl_problem;

typedef enum dnl_access {
    DNL_READ_IN_PLACE,
    DNL_STAGE_BLOCKS, /* packed into scratch, a block at a time */
    DNL_PACK_ONCE     /* a constant */
} dnl_access;

typedef struct dnl_plan {
    dnl_method method;
    int lanes;
    dnl_tile tile;
    dnl_access a, b;
    bool turned;         /* as in dnl_product */
    bool pads_k;         /* to the tile's granule */
    bool kernel_packs_b; /* during its first row of tiles */
    /* B is read in place after all, in a run that has at most so many rows: [if it finds B on a
     * cache line]. */
    int64_t rows_without_packing[2];
    double cycles; /* for one point of the batch */
    bool waits_for_memory;

    int64_t mc, nc, kc, chunk;
    bool keeps_a; /* A's block stays in L2 instead of B's, and neighbouring tasks share it */
    int splits;   /* parts of k that are summed as separate tasks */
    int workers;
    double prefetch_rate; /* as in dnl_kernel_desc */
} dnl_plan;

/* ---- Method ---------------------------------------------------------------------------------- */

static inline bool dnl_k_is_adjacent(const dnl_view *view)
{
    return view->k == dnl_type_size(view->type);
}

static inline bool dnl_lines_are_adjacent(const dnl_view *view)
{
    return view->line == dnl_type_size(view->type);
}

static inline int64_t dnl_factor_bytes(const dnl_factor *f, int64_t lines, int64_t k)
{
    return lines * k * dnl_type_size(f->view.type);
}

/* Whether the kernels need no padding along k. */
static bool dnl_takes_k(const dnl_problem *p, const dnl_tile *tile)
{
    int granule = dnl_granule(tile);
    return !(p->any_k && granule > 1) &&
           (p->k % granule == 0 || (dnl_takes_ragged_k(tile) && p->may_regroup && p->k > granule));
}

/* The k to tell a kernel that multiplies so much of it. */
static int64_t dnl_kernel_k(const dnl_plan *plan, int64_t k)
{
    return plan->pads_k ? dnl_round_up(k, dnl_granule(&plan->tile)) : k;
}

/* Whether a kernel can read the factor's lines as they are. */
static bool dnl_reads_lines(const dnl_plan *plan, const dnl_view *view, dnl_type type)
{
    return view->type == type && dnl_k_is_adjacent(view) && !plan->pads_k;
}

static dnl_access dnl_choose_a_access(const dnl_cpu *cpu, const dnl_problem *p,
                                      const dnl_plan *plan)
{
    const dnl_view *a = &p->a.view;
    dnl_format format = plan->tile.format;
    if (p->a.constant)
        return DNL_PACK_ONCE;
    if (dnl_reads_lines(plan, a, format.a))
        return DNL_READ_IN_PLACE;
    if (plan->method != DNL_METHOD_BROADCAST || a->type != format.a || format.group > 1)
        return DNL_STAGE_BLOCKS;
    /* A broadcast takes any stride along k, but each step then needs a new cache line. That is fine
     * while those lines stay in cache for the next rows, or if they are used too little to repay a
     * copy. */
    bool compact = p->k * dnl_abs(a->k) <= cpu->l2_bytes / 8;
    return compact || p->n <= plan->tile.nr ? DNL_READ_IN_PLACE : DNL_STAGE_BLOCKS;
}

static dnl_access dnl_choose_b_access(const dnl_cpu *cpu, const dnl_problem *p,
                                      const dnl_plan *plan)
{
    const dnl_view *b = &p->b.view;
    dnl_format format = plan->tile.format;
    if (p->b.constant)
        return DNL_PACK_ONCE;
    if (plan->method == DNL_METHOD_DOT)
        return dnl_reads_lines(plan, b, format.b) ? DNL_READ_IN_PLACE : DNL_STAGE_BLOCKS;
    if (b->type != format.b || !dnl_lines_are_adjacent(b))
        return DNL_STAGE_BLOCKS;
    if (format.group > 1) /* one row of tiles has no use for a packed copy */
        return plan->kernel_packs_b && p->may_regroup && p->m <= plan->tile.mr && !p->any_m
                   ? DNL_READ_IN_PLACE
                   : DNL_STAGE_BLOCKS;
    /* Rows of B that lie far apart crowd into a few cache sets and pages, which matters once
     * several rows of tiles come back for them. */
    bool compact = p->k * dnl_abs(b->k) <= cpu->l1_bytes || p->n <= plan->tile.nr;
    return compact || p->m <= 2 * (int64_t)plan->tile.mr ? DNL_READ_IN_PLACE : DNL_STAGE_BLOCKS;
}

/* `along` is the source's stride in the direction of the packed vectors, and `across` the other. */
static double dnl_pack_cycles(const dnl_backend *backend, const dnl_view *view, int64_t along,
                              int64_t across, double elements)
{
    const double call = 40, copy = 2, transposition = 5;
    int size = dnl_type_size(view->type);
    double vector = along == size ? copy : across == size ? transposition : backend->lanes;
    return call + elements * vector / backend->lanes;
}

/* The lanes that it takes to pack a line as a line. */
static inline double dnl_lanes_in_line(const dnl_view *view, dnl_type type, double k)
{
    return dnl_k_is_adjacent(view) && dnl_moves_as_bits(view->type, type)
               ? k * dnl_type_size(type) / 4
               : k;
}

/* Whether A's rows are better packed as one run, since each would leave many lanes empty. */
static bool dnl_joins_rows(const dnl_problem *p, const dnl_plan *plan)
{
    const dnl_view *a = &p->a.view;
    return plan->method == DNL_METHOD_BROADCAST && dnl_k_is_adjacent(a) && a->line == p->k * a->k &&
           p->m >= DNL_JOINED_LINES && p->k % plan->tile.format.group == 0 && !p->any_k &&
           dnl_lanes_in_line(a, plan->tile.format.a, (double)p->k) < 2 * plan->lanes;
}

/* Factors too large for L2 come slowly. */
static double dnl_memory_cycles(const dnl_cpu *cpu, const dnl_problem *p, const dnl_plan *plan)
{
    dnl_type a = plan->a == DNL_PACK_ONCE ? plan->tile.format.a : p->a.view.type;
    double bytes = (double)(p->m * p->k * dnl_type_size(a) + dnl_factor_bytes(&p->b, p->n, p->k));
    bool one_stream = plan->method == DNL_METHOD_BROADCAST && plan->b == DNL_PACK_ONCE;
    return bytes < 2 * (double)cpu->l2_bytes
               ? 0
               : bytes / (one_stream ? cpu->speeds.one_stream : cpu->speeds.many_streams);
}

static inline bool dnl_straddles(const dnl_view *view, dnl_access access, int64_t lines)
{
    return access == DNL_READ_IN_PLACE && lines > 1 && view->line % DNL_CACHE_LINE != 0;
}

/* A tile must not evict its own rows: A's, nor dst's where k is too short to hide the stores. */
DNL_COLD static int dnl_most_tile_rows(const dnl_problem *p)
{
    enum { SHORT_K = 64 };
    return (int)dnl_min(dnl_rows_in_l1(p->a.constant ? 0 : p->a.view.line),
                        dnl_rows_in_l1(p->k > SHORT_K ? 0 : p->dst_row));
}

/* The time for multiplying and waiting for memory together. They never overlap completely. */
static inline double dnl_overlapped(double multiplies, double memory)
{
    return dnl_larger(multiplies, memory) + 0.2 * dnl_smaller(multiplies, memory);
}

/* Returns false if the back end cannot do the product by this method. */
DNL_COLD static bool dnl_price_method(const dnl_backend *backend, const dnl_problem *p,
                                      dnl_method method, dnl_plan *plan)
{
    const dnl_view *a = &p->a.view, *b = &p->b.view;
    bool turned = method == DNL_METHOD_BROADCAST && backend->woven_rows && p->m > 1 &&
                  p->dst_row == p->dst_size && p->strided_down < p->strided_operands;
    dnl_product product = {method,
                           a->type,
                           b->type,
                           p->m,
                           p->n,
                           p->k,
                           p->any_m,
                           p->may_narrow,
                           p->may_shift,
                           p->ungrouped,
                           !p->b.constant && dnl_lines_are_adjacent(b),
                           turned,
                           turned && p->woven && p->m <= backend->woven_rows && !p->any_m,
                           dnl_most_tile_rows(p)};
    DNL_CLEAR(*plan);
    plan->method = method;
    plan->lanes = backend->lanes;
    plan->turned = turned;
    if ((method != DNL_METHOD_BROADCAST && p->any_k) ||
        !backend->tile(backend, &product, &plan->tile))
        return false;
    plan->pads_k = !dnl_takes_k(p, &plan->tile);
    plan->kernel_packs_b = product.b_in_rows && plan->tile.packs_b &&
                           b->type == plan->tile.format.b && p->k > 0 && !plan->pads_k &&
                           b->k != 0 && !p->any_k;
    plan->a = dnl_choose_a_access(backend->cpu, p, plan);
    plan->b = dnl_choose_b_access(backend->cpu, p, plan);
    plan->kernel_packs_b &= plan->b == DNL_STAGE_BLOCKS;

    double cycles = plan->tile.cycles, m = (double)p->m, n = (double)p->n, k = (double)p->k;
    const double straddling = 0.08; /* what a factor costs whose vectors cross cache lines */
    if (method == DNL_METHOD_DOT)
        cycles *=
            1 + straddling * (dnl_straddles(a, plan->a, p->m) + dnl_straddles(b, plan->b, p->n));
    if (plan->a == DNL_PACK_ONCE && dnl_type_size(plan->tile.format.a) > dnl_type_size(a->type))
        cycles *= 1.25; /* compressed weights should be B, which can stay narrow */
    if (plan->a == DNL_STAGE_BLOCKS)
        cycles += dnl_pack_cycles(backend, a, a->k, a->line,
                                  m * dnl_lanes_in_line(a, plan->tile.format.a, k));
    if (plan->b == DNL_STAGE_BLOCKS && !plan->kernel_packs_b)
        cycles += method == DNL_METHOD_DOT
                      ? dnl_pack_cycles(backend, b, b->k, b->line,
                                        n * dnl_lanes_in_line(b, plan->tile.format.b, k))
                      : dnl_pack_cycles(backend, b, b->line, b->k, n * k);
    double memory = dnl_memory_cycles(backend->cpu, p, plan);
    plan->waits_for_memory = memory > 1.2 * cycles;
    cycles = dnl_overlapped(cycles, memory);
    double vectors = turned && !product.woven ? n * (double)dnl_div_up(p->m, plan->tile.mr)
                                              : m * (double)dnl_div_up(p->n, backend->lanes);
    plan->cycles = cycles * (double)p->k_batch + vectors * 0.4 * p->epilogue_steps +
                   2 * m * n * (turned ? p->strided_down : p->strided_operands);
    return true;
}

DNL_COLD static dnl_plan dnl_choose_method(const dnl_backend *backend, const dnl_problem *p)
{
    dnl_plan best, other;
    dnl_price_method(backend, p, DNL_METHOD_BROADCAST, &best);
    dnl_problem singly = *p;
    singly.ungrouped = true;
    if (best.tile.format.a == DNL_BF16 &&
        dnl_price_method(backend, &singly, DNL_METHOD_BROADCAST, &other) &&
        other.cycles < best.cycles)
        best = other;
    for (int method = DNL_METHOD_DOT; method <= DNL_METHOD_TILES; method++)
        if (dnl_price_method(backend, p, (dnl_method)method, &other) && other.cycles < best.cycles)
            best = other;
    return best;
}

#endif

/* ================================================================================================
 * src/ops/shares.h
 * ============================================================================================= */

/* Cuts a product's blocks further, so that its workers finish together.
 *
 * Smaller tasks even out the workers' loads, but then more of them fetch or pack the same part of a
 * factor. So each way of cutting is played through, as dnl_parallel_for would hand it out. That
 * changes no result. */
#ifndef DNL_OPS_SHARES_H
#define DNL_OPS_SHARES_H

static inline bool dnl_keeps_partials(const dnl_problem *p, const dnl_plan *plan)
{
    return plan->kc < p->k || p->k_batch > 1;
}

/* The cycles for a worker to get hold of one line of a factor. Some of a fetch is hidden. */
static double dnl_line_cycles(const dnl_cpu *cpu, const dnl_problem *p, const dnl_factor *factor,
                              int64_t lines, bool packs)
{
    double bytes = (double)(p->k_batch * dnl_factor_bytes(factor, 1, p->k));
    double share_of_l2 = bytes * (double)lines / (double)cpu->l2_bytes;
    const double unhidden = 0.5 * dnl_smaller(share_of_l2, 1), packing_a_byte = 0.05;
    return bytes * (unhidden / cpu->speeds.one_stream + (packs ? packing_a_byte : 0));
}

typedef struct dnl_played_worker {
    double time;
    int64_t next, end; /* what is left of its own range */
    int64_t held;      /* the run of tasks whose kept factor it has */
} dnl_played_worker;

/* When the last worker would finish, with blocks of mc x nc. */
DNL_COLD static double dnl_finish_time(const dnl_cpu *cpu, const dnl_problem *p,
                                       const dnl_plan *plan, int64_t mc, int64_t nc)
{
    const double slow_core = 0.03; /* the share of a task to allow for one */
    /* A cut between columns interrupts each row of dst, and of a B that is read in place. */
    const double seam = nc < p->n ? 10 : 0;
    const double handing_out = 600;
    const double start = handing_out + (plan->b == DNL_READ_IN_PLACE ? seam * (double)p->k : 0);
    double parts = plan->splits, element = plan->cycles / (double)(p->m * p->n) / parts;
    double row = dnl_line_cycles(cpu, p, &p->a, p->m, plan->a == DNL_STAGE_BLOCKS) / parts;
    double col =
        dnl_line_cycles(cpu, p, &p->b, p->n, plan->b == DNL_STAGE_BLOCKS && !plan->kernel_packs_b) /
        parts;
    int64_t row_blocks = dnl_div_up(p->m, mc), col_blocks = dnl_div_up(p->n, nc);
    int64_t blocks = row_blocks * col_blocks, inner = plan->keeps_a ? col_blocks : row_blocks;

    dnl_played_worker workers[DNL_MAX_WORKERS];
    int64_t tasks = blocks * p->batch * plan->splits;
    for (int i = 0; i < plan->workers; i++) {
        workers[i].time = 0;
        workers[i].next = dnl_div_up(tasks * i, plan->workers);
        workers[i].end = dnl_div_up(tasks * (i + 1), plan->workers);
        workers[i].held = -1;
    }
    double last = 0;
    for (int64_t left = tasks; left > 0; left--) {
        dnl_played_worker *worker = workers, *fullest = workers;
        for (dnl_played_worker *other = workers; other < workers + plan->workers; other++) {
            worker = other->time < worker->time ? other : worker;
            fullest = other->end - other->next > fullest->end - fullest->next ? other : fullest;
        }
        int64_t task = worker->next < worker->end ? worker->next++ : --fullest->end;
        int64_t fast = task % inner, slow = task % blocks / inner;
        double rows = (double)dnl_min(mc, p->m - mc * (plan->keeps_a ? slow : fast));
        double cols = (double)dnl_min(nc, p->n - nc * (plan->keeps_a ? fast : slow));
        bool has = worker->held == task / inner && !dnl_keeps_partials(p, plan);
        worker->held = task / inner;
        worker->time += start + rows * (cols * element + seam + (has && plan->keeps_a ? 0 : row)) +
                        (has && !plan->keeps_a ? 0 : cols * col);
        last = dnl_larger(last, worker->time);
    }
    return last + slow_core * (double)(mc * nc) * element;
}

DNL_COLD static void dnl_share_among_workers(const dnl_cpu *cpu, const dnl_problem *p,
                                             dnl_plan *plan)
{
    enum { PLENTY = 12 }; /* with so many tasks for each worker, the last one hardly matters */
    int64_t most = PLENTY * (int64_t)plan->workers / (p->batch * plan->splits);
    int64_t fewest_down = dnl_div_up(p->m, plan->mc), fewest_across = dnl_div_up(p->n, plan->nc);
    double least = 0;
    for (int64_t across = fewest_across, nc = 0;
         plan->workers > 1 && across * fewest_down <= most && nc != plan->tile.nr;
         across += 1 + across / 8) {
        int64_t wider = nc;
        nc = dnl_block_for_count(p->n, across, plan->tile.nr);
        for (int64_t down = fewest_down, mc = 0; nc != wider && down * across <= most;
             down += 1 + down / 3) {
            int64_t taller = mc;
            mc = dnl_block_for_count(p->m, down, plan->tile.mr);
            double time = mc == taller ? least : dnl_finish_time(cpu, p, plan, mc, nc);
            if (least == 0 || time < least) {
                least = time;
                plan->mc = mc;
                plan->nc = nc;
            }
        }
    }
}

#endif

/* ================================================================================================
 * src/ops/blocks.h
 * ============================================================================================= */

/* The second half of planning a product: cache blocks, and the division into tasks.
 *
 *     for each block of nc columns, and of mc rows          tasks
 *         for each block of kc along k                      B's block, kc x nc, stays in L2
 *             for each chunk of rows                        one kernel call
 *                 for each tile of mr rows                  A's rows, mr x kc, stay in L1
 *                     for each tile of nr columns           the sums stay in registers
 *
 * Whatever decides the order of a sum (method, tile, kc and splits) follows the shape alone. Only
 * mc and nc look at the number of workers. */
#ifndef DNL_OPS_BLOCKS_H
#define DNL_OPS_BLOCKS_H

enum {
    /* The next block of B is prefetched during a block's last few chunks. Any earlier, and A
     * passing through L2 would push it out again. */
    DNL_CHUNKS_THAT_FETCH_B = 6,
    DNL_WIDE_TILE = 48,              /* it can afford to take B from L2 */
    DNL_SHORTEST_PREFETCHING_K = 128 /* below it, prefetches cost more than they save */
};

static inline int64_t dnl_b_block_budget(const dnl_cpu *cpu)
{
    return cpu->l2_bytes * 42 / 100; /* the rest is for the next block, and A and dst passing by */
}

static double dnl_problem_bytes(const dnl_problem *p)
{
    double factors =
        (double)(dnl_factor_bytes(&p->a, p->m, p->k) + dnl_factor_bytes(&p->b, p->n, p->k));
    return (double)p->batch * ((double)p->k_batch * factors + (double)(p->m * p->n * p->dst_size));
}

/* One factor's block waits in L2 while the other factor goes by, once for each such block. The one
 * that goes by should be the one that needs no packing of its own. */
static inline bool dnl_prefers_to_keep_a(const dnl_plan *plan)
{
    return plan->a == DNL_STAGE_BLOCKS && plan->b != DNL_STAGE_BLOCKS;
}

/* ---- Along k --------------------------------------------------------------------------------- */

/* Each further block of k is another trip through memory for the sums, so long is good. */
DNL_COLD static int64_t dnl_longest_kc(const dnl_cpu *cpu, const dnl_problem *p,
                                       const dnl_plan *plan)
{
    enum { FEW_ROWS = 48, SHORT_KC = 256, DOT_COLS = 4 };
    const dnl_tile *tile = &plan->tile;
    int64_t a_size = dnl_type_size(tile->format.a), b_size = dnl_type_size(tile->format.b);

    /* Where B's rows are read in place from memory, the prefetchers can follow only a few, and
     * fewer if a vector is only part of a cache line. */
    int64_t streams =
        4 * plan->lanes < DNL_CACHE_LINE ? dnl_min(cpu->speeds.streams, 16) : cpu->speeds.streams;
    if (plan->b == DNL_READ_IN_PLACE && plan->method == DNL_METHOD_BROADCAST && p->n > tile->nr &&
        dnl_factor_bytes(&p->b, p->n, p->k) > cpu->l2_bytes)
        return p->m == 1 ? dnl_min(streams / 2, 16) : streams;
    /* With few rows, packing such a B is much of the work. Short wide blocks are read fastest. */
    if (plan->kernel_packs_b && p->m <= FEW_ROWS &&
        dnl_factor_bytes(&p->b, p->n, p->k) > cpu->l2_bytes)
        return 4 * (int64_t)cpu->speeds.streams;
    /* A dot tile reads its rows of A again for every few columns, which must not push them out of
     * L1. */
    bool streams_a = p->n <= tile->nr && plan->a != DNL_STAGE_BLOCKS && plan->waits_for_memory;
    if (plan->method == DNL_METHOD_DOT && p->m > 1 && p->n > DOT_COLS &&
        !(streams_a && p->m > tile->mr))
        return cpu->l1_bytes * 2 / 3 / (tile->mr * a_size + DOT_COLS * b_size);
    /* If one factor is read only once, only the other need stay. */
    if (p->m <= tile->mr && plan->b != DNL_STAGE_BLOCKS)
        return cpu->l2_bytes / 8 / (p->m * a_size);
    if (streams_a)
        return cpu->l2_bytes / 8 / (p->n * b_size);

    int64_t rows = plan->method == DNL_METHOD_TILES ? dnl_div_up((int64_t)tile->mr * 3, 4)
                                                    : dnl_min(tile->mr, 6);
    int64_t cols = dnl_min(2 * (int64_t)tile->nr, dnl_round_up(p->n, tile->nr));
    int64_t most =
        dnl_min(cpu->l1_bytes / 2 / (rows * a_size), dnl_b_block_budget(cpu) / (cols * b_size));
    /* Unless it can be kept, A is transposed again for each block of columns, so those should be
     * wide. */
    if (plan->a == DNL_STAGE_BLOCKS && !dnl_k_is_adjacent(&p->a.view) &&
        !(dnl_prefers_to_keep_a(plan) && p->k <= most) &&
        dnl_min(most, p->k) * p->n * b_size > dnl_b_block_budget(cpu)) {
        int64_t one_block = dnl_b_block_budget(cpu) / (p->n * b_size);
        most =
            dnl_min(most, one_block >= SHORT_KC && plan->kernel_packs_b ? one_block : 2 * SHORT_KC);
    }
    return most;
}

/* A small output has too few tiles to share among threads, so they share k instead. */
DNL_COLD static int dnl_choose_splits(const dnl_problem *p, const dnl_plan *plan)
{
    enum { MAX_SPLITS = 16, SMALL_SIDE = 128, SHORTEST_SPLIT = 256, CYCLES_A_SPLIT = 50000 };
    int splits = 1;
    if (p->m > SMALL_SIDE || p->n > SMALL_SIDE || p->batch * p->k_batch > 1)
        return splits;
    /* With few rows there is little else to share, so the first cut comes sooner. */
    int first = p->m <= 2 * (int64_t)plan->tile.mr ? CYCLES_A_SPLIT / 3 : CYCLES_A_SPLIT;
    while (splits < MAX_SPLITS &&
           plan->cycles >= 2 * splits * (splits == 1 ? first : CYCLES_A_SPLIT) &&
           p->k >= 2 * splits * dnl_max(SHORTEST_SPLIT, 4 * dnl_min(p->m, p->n)))
        splits *= 2;
    return splits;
}

DNL_COLD static void dnl_choose_kc(const dnl_cpu *cpu, const dnl_problem *p, dnl_plan *plan)
{
    int64_t most = dnl_longest_kc(cpu, p, plan);
    int64_t unit = plan->tile.granule ? plan->tile.granule : most < 256 ? 8 : 64;
    plan->splits = dnl_choose_splits(p, plan);
    int64_t kc = dnl_round_up(dnl_even_block(dnl_div_up(p->k, plan->splits), most, unit), unit);
    plan->kc = dnl_max(dnl_min(p->k, kc), 1);
}

/* ---- Rows and columns ------------------------------------------------------------------------ */

/* Whether `rows` rows of A's block can wait in L2 for the next block of columns. */
static inline bool dnl_a_stays(const dnl_cpu *cpu, const dnl_plan *plan, int64_t rows)
{
    return rows * plan->kc * dnl_type_size(plan->tile.format.a) <= cpu->l2_bytes / 2;
}

/* Each block of columns is another pass over A. Where those passes are cheap, narrow blocks leave
 * more of the caches to the rest. */
DNL_COLD static int64_t dnl_widest_nc(const dnl_cpu *cpu, const dnl_problem *p,
                                      const dnl_plan *plan, bool beyond_l2)
{
    enum { SHORT_K = 192 };
    int64_t budget = dnl_b_block_budget(cpu);
    /* With a short k, writing dst is much of the work, and that is fastest in long rows. */
    bool heavy_dst = p->k < SHORT_K && p->m * p->n * p->dst_size > cpu->l2_bytes;
    bool cheap_passes = !heavy_dst && dnl_a_stays(cpu, plan, plan->mc) &&
                        (plan->a != DNL_STAGE_BLOCKS || !dnl_keeps_partials(p, plan));
    bool streams_b = plan->b == DNL_READ_IN_PLACE && p->m <= plan->tile.mr; /* in long runs */
    if (streams_b)
        budget = cpu->l2_bytes;
    else if (cheap_passes && plan->b == DNL_STAGE_BLOCKS)
        budget = cpu->l1_bytes / 2;
    else if (cheap_passes && beyond_l2)
        budget /= 4;
    else if (!beyond_l2 && plan->b != DNL_STAGE_BLOCKS)
        budget = cpu->l2_bytes;
    return budget / (plan->kc * dnl_type_size(plan->tile.format.b));
}

/* A call takes a chunk of rows when the next one is to be prefetched or packed in between. */
DNL_COLD static void dnl_choose_chunk(const dnl_cpu *cpu, const dnl_problem *p, dnl_plan *plan,
                                      bool beyond_l2)
{
    enum { TILES = 8, TRANSPOSED_ROWS = 16 };
    int64_t mr = plan->tile.mr, line = plan->kc * dnl_type_size(plan->tile.format.a);
    plan->chunk = plan->mc;
    if (dnl_a_stays(cpu, plan, plan->mc) && !(plan->a == DNL_STAGE_BLOCKS && plan->nc == p->n))
        return;
    if (!beyond_l2 && plan->a != DNL_STAGE_BLOCKS)
        return;
    int64_t unit = mr;
    while (!dnl_k_is_adjacent(&p->a.view) && unit % TRANSPOSED_ROWS && unit < TILES * mr)
        unit *= 2;
    int64_t rows = dnl_max(dnl_min(TILES * mr, 48), cpu->l1_bytes / 2 / line);
    plan->chunk = dnl_even_block(plan->mc, dnl_round_up(rows, unit), unit);
    /* Where k varies, each chunk is packed as a panel, and only the very last may be short. */
    if (p->any_k && plan->a == DNL_STAGE_BLOCKS && plan->mc < p->m) {
        int64_t chunks = dnl_div_up(plan->mc, plan->chunk);
        plan->chunk = dnl_round_up(dnl_div_up(plan->mc, chunks), mr);
        plan->mc = dnl_min(chunks * plan->chunk, p->m);
    }
}

/* A few rows of tiles do not repay packing B, unless its rows crowd into few cache sets.
 * Beyond L2 the prefetchers must also follow enough of them for a block of k. */
DNL_COLD static bool dnl_is_better_unpacked(const dnl_cpu *cpu, const dnl_problem *p,
                                            const dnl_plan *plan)
{
    enum { FEW_ROWS_OF_TILES = 10, FEWER = 4, UNCROWDED_ROWS = 64 };
    bool in_l2 = dnl_factor_bytes(&p->b, p->n, p->k) <= cpu->l2_bytes;
    return plan->kernel_packs_b && plan->tile.format.group == 1 && !p->any_m &&
           p->m <= (int64_t)plan->tile.mr *
                       (in_l2 && plan->tile.nr >= DNL_WIDE_TILE ? FEW_ROWS_OF_TILES : FEWER) &&
           (in_l2 ? dnl_rows_in_l1(p->b.view.k) : cpu->speeds.streams) >= UNCROWDED_ROWS;
}

/* Packing repays a B that is not aligned, or whose rows crowd into few cache sets: a wide tile can
 * afford to take them from L2, and a narrow one cannot. It never repays a run with very
 * few rows. */
DNL_COLD static void dnl_choose_when_to_pack_b(const dnl_cpu *cpu, const dnl_problem *p,
                                               dnl_plan *plan)
{
    enum { FEW_ROWS_OF_TILES = 32, PAGE = 4096 };
    if (!plan->kernel_packs_b || plan->tile.format.group > 1 || dnl_keeps_partials(p, plan))
        return;
    int64_t b_row = dnl_abs(p->b.view.k), crowded = p->k * dnl_min(b_row & -b_row, PAGE);
    int64_t few = FEW_ROWS_OF_TILES * (int64_t)plan->tile.mr;
    bool stays =
        crowded <= (plan->tile.nr >= DNL_WIDE_TILE ? cpu->l2_bytes / 4 : cpu->l1_bytes * 2 / 3) &&
        b_row % DNL_CACHE_LINE == 0 && p->k * b_row <= cpu->l2_bytes;
    plan->rows_without_packing[0] = p->any_m ? 2 * plan->tile.mr : 0;
    plan->rows_without_packing[1] =
        stays && (p->m <= few || p->any_m) ? few : plan->rows_without_packing[0];
}

/* From L3, prefetching pays only where there are multiplies to hide it behind. From memory it pays
 * too for any B but one long stream, which the hardware follows better, as it does a batch of tiny
 * products. */
DNL_COLD static void dnl_choose_prefetching(const dnl_cpu *cpu, const dnl_problem *p,
                                            dnl_plan *plan)
{
    enum { FEW_ROWS = 6, FEW_STREAMS = 8 };
    const double l3 = (double)dnl_min(24 << 20, 48 * cpu->l2_bytes),
                 tiny = (double)cpu->l1_bytes / 3;
    double bytes = dnl_problem_bytes(p);
    bool dots = plan->method == DNL_METHOD_DOT;
    bool hidden = p->m > plan->tile.mr && !plan->waits_for_memory && !dots &&
                  p->k >= DNL_SHORTEST_PREFETCHING_K && plan->kc >= DNL_SHORTEST_PREFETCHING_K / 2;
    /* The hardware cannot follow a row of a transposed A for every step of k. */
    bool scattered = plan->a == DNL_READ_IN_PLACE && !dnl_k_is_adjacent(&p->a.view) &&
                     p->m > p->n && p->k > FEW_STREAMS;
    bool from_memory =
        bytes > l3 && bytes > tiny * (double)(p->batch * p->k_batch) && p->k > 0 &&
        p->m > FEW_ROWS &&
        (p->m >= p->n || (!dots && dnl_factor_bytes(&p->b, p->n, p->k) <= cpu->l2_bytes / 2));
    if (bytes <= (double)(cpu->l2_bytes * plan->workers) || !(hidden || from_memory || scattered))
        return;
    int64_t fetching_rows = dnl_min(plan->mc, DNL_CHUNKS_THAT_FETCH_B * plan->chunk);
    plan->prefetch_rate =
        (double)dnl_type_size(p->a.view.type) / (double)(plan->keeps_a ? p->n : plan->nc) +
        (double)dnl_type_size(p->b.view.type) / (double)fetching_rows;
}

DNL_COLD static void dnl_choose_blocks(const dnl_cpu *cpu, const dnl_problem *p, int workers,
                                       dnl_plan *plan)
{
    bool beyond_l2 = dnl_problem_bytes(p) > 0.8 * (double)cpu->l2_bytes * workers;
    plan->workers = workers;
    if (dnl_is_better_unpacked(cpu, p, plan)) {
        plan->b = DNL_READ_IN_PLACE;
        plan->kernel_packs_b = false;
    }
    dnl_choose_kc(cpu, p, plan);
    plan->keeps_a = dnl_prefers_to_keep_a(plan) && !dnl_keeps_partials(p, plan) && !p->any_k &&
                    p->n * plan->kc * dnl_type_size(plan->tile.format.b) > dnl_b_block_budget(cpu);
    plan->mc = p->m;
    if (plan->keeps_a)
        plan->mc = dnl_even_block(
            p->m, dnl_b_block_budget(cpu) / (plan->kc * dnl_type_size(plan->tile.format.a)),
            plan->tile.mr);
    plan->nc = dnl_even_block(p->n, dnl_widest_nc(cpu, p, plan, beyond_l2), plan->tile.nr);
    if (dnl_keeps_partials(p, plan) && plan->splits == 1)
        plan->mc = dnl_even_block(p->m, cpu->l2_bytes / (4 * plan->nc), plan->tile.mr);
    dnl_share_among_workers(cpu, p, plan);
    dnl_choose_chunk(cpu, p, plan, beyond_l2);
    dnl_choose_when_to_pack_b(cpu, p, plan);

    dnl_choose_prefetching(cpu, p, plan);
}

#endif

/* ================================================================================================
 * src/ops/driver.h
 * ============================================================================================= */

/* Runs a planned contraction: the loops of blocks.h around the kernels, packing and prefetching as
 * it goes. */
#ifndef DNL_OPS_DRIVER_H
#define DNL_OPS_DRIVER_H

enum { DNL_SMALL_SCRATCH_BYTES = 20480 }; /* little enough for a real-time thread's stack */

/* One factor, as the driver finds it. */
typedef struct dnl_side {
    dnl_view source;  /* at the factor's slot: the user's tensor, or a constant's packed copy */
    int source_width; /* of that copy's panels, or 0 */
    bool staged;
    dnl_packer packer;
    int64_t buffer; /* where a worker stages it in its scratch */
} dnl_side;

typedef struct dnl_contraction {
    dnl_route route;
    dnl_plan plan;
    dnl_side a, b;
    int64_t split_blocks; /* blocks of k in a split */
    /* Scratch: each worker's dnl_staged, its buffers and its partial sums, then the splits' sums.
     */
    int64_t worker_bytes, partial_offset, partial_row, split_bytes;
    dnl_kernel kernels[2][2][2]; /* [the last columns][the last of k][runs the epilogue] */
    dnl_kernel in_place[2];      /* [the last columns], for rows_without_packing */
    dnl_kernel whole;            /* stands in for them all: see dnl_run_small_contraction */
    dnl_kernel finish;           /* adds up the splits */
    dnl_dim m, n, k;
    dnl_space batch, k_batch;
    bool has_terms; /* in place of k_batch, it sums over the terms of the frame's call */
} dnl_contraction;

/* What a worker's buffer holds, so that the next task need not pack the same again. */
typedef struct dnl_staged {
    const char *source;
    int64_t lines, k;
} dnl_staged;

typedef struct dnl_contraction_job {
    const dnl_contraction *c;
    const dnl_frame *frame;
    int64_t m, k, row_blocks, col_blocks, k_blocks, steps, splits, tasks;
} dnl_contraction_job;

/* One task's part of dst, and the steps along k that it takes. */
typedef struct dnl_block {
    int64_t row, rows, col, cols, split;
    int64_t first_step, end_step;
    char *slot[DNL_MAX_SLOTS]; /* at its point of the batch */
} dnl_block;

/* The parts of A and B that one step along k multiplies. */
typedef struct dnl_slab {
    const char *a, *b;
    int64_t rows, cols, k;
} dnl_slab;

static inline void dnl_locate_block(const dnl_contraction_job *job, int64_t task, dnl_block *block)
{
    const dnl_contraction *c = job->c;
    if (c->plan.keeps_a)
        block->col = dnl_next_digit(&task, job->col_blocks) * c->plan.nc;
    block->row = dnl_next_digit(&task, job->row_blocks) * c->plan.mc;
    if (!c->plan.keeps_a)
        block->col = dnl_next_digit(&task, job->col_blocks) * c->plan.nc;
    block->split = dnl_next_digit(&task, job->splits);
    block->rows = dnl_min(c->plan.mc, job->m - block->row);
    block->cols = dnl_min(c->plan.nc, c->n.size - block->col);
    block->first_step = block->split * c->split_blocks;
    block->end_step =
        block->split + 1 < job->splits ? block->first_step + c->split_blocks : job->steps;
    dnl_route_slots(block->slot, &c->route, job->frame);
    dnl_move_to_point(block->slot, c->route.slots, &c->batch, task, job->frame);
}

static inline dnl_slab dnl_locate_slab(const dnl_contraction_job *job, const dnl_block *block,
                                       int64_t step)
{
    const dnl_contraction *c = job->c;
    int64_t k = dnl_next_digit(&step, job->k_blocks) * c->plan.kc;
    char *factors[] = {block->slot[DNL_SLOT_A], block->slot[DNL_SLOT_B]};
    const dnl_call *terms = &job->frame->call;
    if (!c->has_terms) {
        dnl_move_to_point(factors, 2, &c->k_batch, step, job->frame);
    } else {
        factors[0] = terms->pairs ? (char *)terms->pairs[step].a
                                  : terms->slot[DNL_SLOT_A] + step * terms->a_step;
        factors[1] = terms->pairs ? (char *)terms->pairs[step].b
                                  : terms->slot[DNL_SLOT_B] + step * terms->b_step;
    }
    dnl_slab slab = {factors[0] + dnl_view_offset(&c->a.source, block->row, k),
                     factors[1] + dnl_view_offset(&c->b.source, block->col, k), block->rows,
                     block->cols, dnl_min(c->plan.kc, job->k - k)};
    return slab;
}

/* Points the call at a block of one factor, packing it unless the worker still holds it, or the
 * kernel will. */
static inline void dnl_stage_block(const dnl_side *side, char *scratch, int slot, dnl_staged block,
                                   bool kernel_packs, dnl_call *call)
{
    call->slot[slot] = side->staged ? scratch + side->buffer : (char *)block.source;
    if (!side->staged)
        return;
    dnl_staged *held = (dnl_staged *)(void *)scratch + slot;
    if (held->source == block.source && held->lines == block.lines && held->k == block.k)
        return;
    *held = block;
    if (kernel_packs)
        call->b_source = block.source;
    else
        dnl_pack(&side->packer, block.source, call->slot[slot], block.lines, block.k);
}

/* ---- Prefetching ----------------------------------------------------------------------------- */

static dnl_region dnl_region_of(const dnl_side *side, const char *start, int64_t lines, int64_t k)
{
    const dnl_view *view = &side->source;
    if (!side->source_width)
        return dnl_region_in(view, start, lines, k);
    dnl_region panels = {start, dnl_div_up(k, view->group) * view->k,
                         view->leap * side->source_width, dnl_div_up(lines, side->source_width)};
    return panels;
}

/* Lists what to fetch during the chunk at `row`: the next chunk of A, and this chunk's share of the
 * next block of B. */
static void dnl_list_ahead(const dnl_contraction *c, const dnl_slab *slab, const dnl_slab *next,
                           int64_t row, dnl_region ahead[3])
{
    int64_t chunk = c->plan.chunk, after = row + chunk;
    int count = 0;
    if (after < slab->rows)
        ahead[0] = dnl_region_of(&c->a, slab->a + after * c->a.source.leap,
                                 dnl_min(chunk, slab->rows - after), slab->k);
    else
        ahead[0] =
            dnl_region_of(&c->a, next->a,
                          next->a == slab->a && row == 0 ? 0 : dnl_min(chunk, next->rows), next->k);
    count += ahead[0].rows > 0;

    int64_t chunks = dnl_div_up(slab->rows, chunk),
            parts = dnl_min(chunks, DNL_CHUNKS_THAT_FETCH_B);
    int64_t part = row / chunk - (chunks - parts);
    if (next->b != slab->b && part >= 0) {
        ahead[count] = dnl_parts_of_region(dnl_region_of(&c->b, next->b, next->cols, next->k), part,
                                           part + 1, parts);
        count += ahead[count].rows > 0;
    }
    ahead[count].rows = 0;
}

/* The step after this one, supposing that the same worker takes the next task. */
static dnl_slab dnl_next_slab(const dnl_contraction_job *job, int64_t task, const dnl_block *block,
                              int64_t step)
{
    dnl_block following;
    if (step + 1 < block->end_step)
        return dnl_locate_slab(job, block, step + 1);
    if (task + 1 == job->tasks)
        return dnl_locate_slab(job, block, step);
    dnl_locate_block(job, task + 1, &following);
    return dnl_locate_slab(job, &following, following.first_step);
}

/* ---- Tasks ----------------------------------------------------------------------------------- */

static inline void dnl_aim_epilogue(const dnl_contraction *c, const dnl_block *block, int64_t row,
                                    dnl_call *call)
{
    for (int slot = DNL_SLOT_DST; slot < c->route.slots; slot++) {
        int64_t offset = row * c->m.stride[slot] + block->col * c->n.stride[slot];
        call->slot[slot] = offset ? block->slot[slot] + offset : block->slot[slot];
    }
}

static inline char *dnl_split_sums(const dnl_contraction *c, const dnl_frame *frame, int64_t split)
{
    return frame->scratch + c->plan.workers * c->worker_bytes + split * c->split_bytes;
}

static void dnl_contraction_task(void *context, int64_t task, int worker)
{
    const dnl_contraction_job *job = (const dnl_contraction_job *)context;
    const dnl_contraction *c = job->c;
    const dnl_plan *plan = &c->plan;
    dnl_block block;
    dnl_locate_block(job, task, &block);
    char *scratch = c->worker_bytes ? job->frame->scratch + worker * c->worker_bytes : NULL;
    char *partial = c->partial_offset ? scratch + c->partial_offset : NULL;
    if (plan->splits > 1)
        partial =
            dnl_split_sums(c, job->frame, block.split) + block.row * c->partial_row + 4 * block.col;

    dnl_region ahead[3];
    dnl_call call;
    call.ahead = ahead;
    call.b_source = NULL;
    call.a_step = (c->a.staged ? c->a.packer.to : c->a.source).k;
    call.b_step = (c->b.staged ? c->b.packer.to : c->b.source).k;
    for (int64_t step = block.first_step; step < block.end_step; step++) {
        dnl_slab slab = dnl_locate_slab(job, &block, step);
        dnl_slab next = plan->prefetch_rate > 0 ? dnl_next_slab(job, task, &block, step) : slab;
        bool finishes = step + 1 == job->steps && plan->splits == 1;
        const dnl_kernel *kernel =
            &c->kernels[block.cols < plan->nc][slab.k < plan->kc && !c->k.dynamic][finishes];
        dnl_staged b = {slab.b, slab.cols, slab.k};
        if (job->m <= plan->rows_without_packing[(uintptr_t)slab.b % DNL_CACHE_LINE == 0]) {
            kernel = &c->in_place[block.cols < plan->nc];
            call.slot[DNL_SLOT_B] = (char *)slab.b;
        } else {
            dnl_stage_block(&c->b, scratch, DNL_SLOT_B, b,
                            plan->kernel_packs_b && slab.rows >= plan->tile.mr, &call);
        }
        call.count =
            dnl_whole_groups(slab.k + plan->tile.format.group - 1, plan->tile.format.group);
        call.partials = step > block.first_step;

        for (int64_t row = 0; row < slab.rows; row += plan->chunk) {
            call.rows = dnl_min(plan->chunk, slab.rows - row);
            dnl_staged a = {slab.a + row * c->a.source.leap, call.rows, slab.k};
            dnl_stage_block(&c->a, scratch, DNL_SLOT_A, a, false, &call);
            call.slot[DNL_SLOT_PARTIAL] = partial ? partial + row * c->partial_row : NULL;
            if (finishes)
                dnl_aim_epilogue(c, &block, block.row + row, &call);
            if (plan->prefetch_rate > 0)
                dnl_list_ahead(c, &slab, &next, row, ahead);
            dnl_call_kernel(kernel, &call);
            call.b_source = NULL;
        }
    }
}

/* The splits are added in order, by one thread, so the result does not depend on who made them. */
static void dnl_finish_splits(const dnl_contraction_job *job)
{
    const dnl_contraction *c = job->c;
    dnl_call call;
    dnl_route_slots(call.slot, &c->route, job->frame);
    call.slot[DNL_SLOT_PARTIAL] = dnl_split_sums(c, job->frame, 0);
    call.partials = job->splits;
    call.rows = job->m;
    dnl_call_kernel(&c->finish, &call);
}

/* Counts the blocks and tasks for the sizes of one run. */
static inline void dnl_count_tasks(dnl_contraction_job *job)
{
    const dnl_contraction *c = job->c;
    job->row_blocks = job->m <= c->plan.mc ? 1 : dnl_div_up(job->m, c->plan.mc);
    job->col_blocks = c->n.size == c->plan.nc ? 1 : dnl_div_up(c->n.size, c->plan.nc);
    job->k_blocks = job->k <= c->plan.kc ? 1 : dnl_div_up(job->k, c->plan.kc);
    job->steps = job->k_blocks * (c->has_terms && job->frame ? job->frame->call.count
                                                             : dnl_points(&c->k_batch, NULL));
    job->splits = c->plan.splits == 1 ? 1 : dnl_div_up(job->steps, c->split_blocks);
    job->tasks = job->row_blocks * job->col_blocks * job->splits * dnl_points(&c->batch, NULL);
}

/* One worker, and one block for each point of a one-dimensional batch: the driver's bookkeeping
 * would cost as much as the product. This passes for a kernel, and stages the factors on
 * the stack. */
static void dnl_run_small_contraction(const dnl_call *given, const void *contraction)
{
    const dnl_contraction *c = (const dnl_contraction *)contraction;
    char stack[DNL_SMALL_SCRATCH_BYTES + DNL_CACHE_LINE],
        *scratch = dnl_align(stack, DNL_CACHE_LINE);
    const dnl_kernel *kernel = &c->kernels[0][c->k.size == 0][1];
    const dnl_dim *batch = c->batch.dim;
    char *a = given->slot[DNL_SLOT_A], *b = given->slot[DNL_SLOT_B];
    dnl_call call;
    call.rows = given->rows;
    bool kernel_packs = c->plan.kernel_packs_b && call.rows >= c->plan.tile.mr;
    for (int slot = DNL_SLOT_DST; slot < c->route.slots; slot++)
        call.slot[slot] = given->slot[slot];

    for (int64_t left = c->batch.rank ? batch->size : 1;;) {
        call.slot[DNL_SLOT_A] = c->a.staged ? scratch + c->a.buffer : a;
        call.slot[DNL_SLOT_B] = c->b.staged ? scratch + c->b.buffer : b;
        if (c->a.staged)
            dnl_pack(&c->a.packer, a, call.slot[DNL_SLOT_A], call.rows, c->k.size);
        call.b_source = kernel_packs ? b : NULL;
        if (c->b.staged && !kernel_packs)
            dnl_pack(&c->b.packer, b, call.slot[DNL_SLOT_B], c->n.size, c->k.size);
        dnl_call_kernel(kernel, &call);
        if (--left == 0)
            break;
        a += batch->stride[DNL_SLOT_A];
        b += batch->stride[DNL_SLOT_B];
        for (int slot = DNL_SLOT_DST; slot < c->route.slots; slot++)
            if (batch->stride[slot])
                call.slot[slot] += batch->stride[slot];
    }
}

static void dnl_run_contraction(const void *plan, const dnl_frame *frame)
{
    const dnl_contraction *c = (const dnl_contraction *)plan;
    dnl_contraction_job job;
    job.c = c;
    job.frame = frame;
    job.m = dnl_size_in_run(&c->m, frame);
    job.k = dnl_size_in_run(&c->k, frame);
    dnl_count_tasks(&job);

    int workers = c->plan.workers;
    if (workers > 1 && (c->m.dynamic || c->k.dynamic)) {
        double share =
            (double)job.m / (double)c->m.size * (double)job.k / (double)dnl_max(c->k.size, 1);
        workers =
            dnl_workers_for(c->plan.cycles * (double)dnl_points(&c->batch, NULL) * share, workers);
    }
    for (int worker = 0; worker < workers && c->worker_bytes; worker++)
        memset(frame->scratch + worker * c->worker_bytes, 0, 2 * sizeof(dnl_staged));
    dnl_spread(frame, workers, job.tasks, dnl_contraction_task, &job);
    if (c->plan.splits > 1)
        dnl_finish_splits(&job);
}

#endif

/* ================================================================================================
 * src/ops/contraction.h
 * ============================================================================================= */

/* Adds a contraction to an op: dst = output(the sum of A * B over a space's reduced dimensions).
 *
 * A dimension along which B stays still can be m, and one along which A does can be n. One of each,
 * and one reduced dimension, go to the kernels. The driver counts through the rest. */
#ifndef DNL_OPS_CONTRACTION_H
#define DNL_OPS_CONTRACTION_H

/* ---- From a space to a problem --------------------------------------------------------------- */

/* The best of the dimensions of one kind along which the slot `still` does not move, or -1. A
 * dynamic one must be taken. Otherwise long is good, and dense in the slot `dense` is better. */
static int dnl_best_dim(const dnl_space *space, bool reduced, int still, int dense, int size)
{
    int best = -1;
    int64_t best_score = -1;
    for (int i = 0; i < space->rank; i++) {
        const dnl_dim *dim = &space->dim[i];
        int64_t score = dim->size * (dim->stride[dense] == size ? 8 : 1);
        if (dim->dynamic || dim->size == 0)
            score = INT64_MAX;
        if (dim->reduced == reduced && (reduced || dim->stride[still] == 0) && score > best_score) {
            best = i;
            best_score = score;
        }
    }
    return best;
}

static dnl_type dnl_slot_type(const dnl_setup *s, const dnl_route *route, int slot)
{
    return s->operands[slot == DNL_SLOT_NEW ? route->constant : slot].tensor.type;
}

DNL_COLD static dnl_factor dnl_factor_of(const dnl_setup *s, const dnl_contraction *c, int side,
                                         const dnl_dim *lines)
{
    int slot = side == DNL_SLOT_A ? c->route.a : c->route.b;
    dnl_type type = dnl_slot_type(s, &c->route, slot);
    int size = dnl_type_size(type);
    /* A single line, or a single step along k, is as good as adjacent. */
    dnl_factor factor = {dnl_view_of(type, lines->size > 1 ? lines->stride[side] : size,
                                     c->k.size > 1 ? c->k.stride[side] : size),
                         dnl_is_constant(s, slot)};
    return factor;
}

/* Sums up c's dimensions for the planner. */
DNL_COLD static void dnl_fill_problem(const dnl_setup *s, const dnl_contraction *c,
                                      const dnl_output *out, dnl_problem *p)
{
    p->m = c->m.size;
    p->n = c->n.size;
    p->k = c->k.size;
    p->batch = dnl_points(&c->batch, NULL);
    p->k_batch = dnl_points(&c->k_batch, NULL);
    p->a = dnl_factor_of(s, c, DNL_SLOT_A, &c->m);
    p->b = dnl_factor_of(s, c, DNL_SLOT_B, &c->n);
    p->dst_size = dnl_type_size(out->type);
    p->dst_row = c->m.stride[DNL_SLOT_DST];

    p->strided_operands = p->strided_down = 0;
    p->woven = true;
    for (int slot = DNL_SLOT_DST; slot < c->route.slots; slot++) {
        int64_t row = c->m.stride[slot], col = c->n.stride[slot];
        p->strided_operands += col < 0 || col > 4;
        p->strided_down += row < 0 || row > 4;
        p->woven &= col == p->m * row || slot == out->bias;
    }
    p->any_m = c->m.dynamic;
    p->any_k = c->k.dynamic;
    p->may_narrow = s->options->math == DNL_MATH_BF16 && c->route.dst == DNL_SLOT_DST;
    p->may_shift = p->may_regroup = true;
    p->ungrouped = false;
}

/* Shares out the space's dimensions among c's m, n, k, batch and k_batch. */
DNL_COLD static void dnl_pose_problem(const dnl_setup *s, const dnl_space *space,
                                      const dnl_output *out, dnl_contraction *c, dnl_problem *p)
{
    dnl_space *rest = &c->batch;
    int a_size = dnl_type_size(dnl_slot_type(s, &c->route, c->route.a));
    *rest = *space;
    c->m = dnl_remove_dim(rest, dnl_best_dim(rest, false, DNL_SLOT_B, DNL_SLOT_PARTIAL, -1));
    c->n = dnl_remove_dim(
        rest, dnl_best_dim(rest, false, DNL_SLOT_A, DNL_SLOT_DST, dnl_type_size(out->type)));
    c->k = dnl_remove_dim(rest, dnl_best_dim(rest, true, DNL_SLOT_A, DNL_SLOT_A, a_size));
    c->k_batch.rank = 0;
    for (int i = rest->rank - 1; i >= 0; i--) {
        if (rest->dim[i].reduced) {
            c->k_batch.dim[c->k_batch.rank] = dnl_remove_dim(rest, i);
            c->k_batch.rank += c->k.size > 0;
        }
    }
    dnl_fill_problem(s, c, out, p);
}

/* Exchanges the factors: the transpose of dst is B^T * A^T. */
DNL_COLD static void dnl_swap_factors(dnl_space *space, dnl_route *route)
{
    int a = route->a;
    route->a = route->b;
    route->b = a;
    for (int i = 0; i < space->rank; i++) {
        int64_t *stride = space->dim[i].stride, first = stride[DNL_SLOT_A];
        stride[DNL_SLOT_A] = stride[DNL_SLOT_B];
        stride[DNL_SLOT_B] = first;
    }
}

/* Prices the product both ways round, and poses the cheaper. */
DNL_COLD static void dnl_orient(const dnl_setup *s, dnl_space *space, const dnl_output *out,
                                dnl_contraction *c, dnl_problem *p)
{
    dnl_pose_problem(s, space, out, c, p);
    c->plan = dnl_choose_method(s->backend, p);
    /* Only rows can vary in number. And in a product of integers, only src can be shifted. */
    bool must_swap = c->n.dynamic;
    if (p->any_m || (out->sum_type == DNL_S32 && c->route.dst == DNL_SLOT_DST))
        return;
    dnl_swap_factors(space, &c->route);
    dnl_pose_problem(s, space, out, c, p);
    dnl_plan swapped = dnl_choose_method(s->backend, p);
    if (must_swap || swapped.cycles < 0.99 * c->plan.cycles) {
        c->plan = swapped;
        return;
    }
    dnl_swap_factors(space, &c->route);
    dnl_pose_problem(s, space, out, c, p);
}

/* ---- Factors --------------------------------------------------------------------------------- */

/* The stage that packs a constant factor: once for each point of the dimensions that it moves
 * along. */
typedef struct dnl_prepack {
    int slot;
    const dnl_packer *packer;
    dnl_space points; /* slot A is the user's copy, and slot B the packed one */
} dnl_prepack;

static void dnl_run_prepack(const void *plan, const dnl_frame *frame)
{
    const dnl_prepack *pre = (const dnl_prepack *)plan;
    for (int64_t point = 0; point < dnl_points(&pre->points, NULL); point++) {
        char *copies[] = {frame->call.slot[DNL_SLOT_NEW], frame->call.slot[pre->slot]};
        dnl_move_to_point(copies, 2, &pre->points, point, frame);
        dnl_pack(pre->packer, copies[0], copies[1], pre->packer->lines, pre->packer->k);
    }
}

/* Adds that stage, and gives the contraction the strides of the packed copy. */
DNL_COLD static void dnl_prepack_side(dnl_setup *s, dnl_contraction *c, int index, dnl_side *side)
{
    dnl_prepack *pre = (dnl_prepack *)dnl_keep(s, sizeof *pre);
    if (!pre)
        return;
    pre->slot = index == DNL_SLOT_A ? c->route.a : c->route.b;
    pre->packer = &side->packer;
    int64_t bytes = dnl_packed_bytes(&side->packer, side->packer.lines);
    for (int i = c->batch.rank + c->k_batch.rank - 1; i >= 0; i--) {
        dnl_dim *dim = i < c->batch.rank ? &c->batch.dim[i] : &c->k_batch.dim[i - c->batch.rank];
        if (dim->stride[index] == 0)
            continue;
        dnl_dim *point = dnl_add_dim(&pre->points, dim->size, false);
        point->stride[DNL_SLOT_A] = dim->stride[index];
        point->stride[DNL_SLOT_B] = dim->stride[index] = bytes;
        bytes *= dim->size;
    }
    s->op->bindings[pre->slot].memory = dnl_keep_buffer(s, bytes);
    dnl_add_stage(s, dnl_run_prepack, pre, pre->slot, 0);
}

/* Returns the view that the kernels get. */
DNL_COLD static dnl_view dnl_build_side(dnl_setup *s, dnl_contraction *c, const dnl_problem *p,
                                        int index)
{
    const dnl_plan *plan = &c->plan;
    dnl_format format = plan->tile.format;
    bool is_a = index == DNL_SLOT_A;
    dnl_side *side = is_a ? &c->a : &c->b;
    dnl_access access = is_a ? plan->a : plan->b;
    side->source = (is_a ? p->a : p->b).view;
    if (access == DNL_READ_IN_PLACE || p->k == 0) {
        side->source = dnl_view_in_groups(side->source, format.group);
        return side->source;
    }

    dnl_packer *packer = &side->packer;
    packer->from = side->source;
    packer->lines = is_a ? p->m : p->n;
    packer->k = p->k;
    packer->granule = dnl_granule(&plan->tile);
    side->staged = access == DNL_STAGE_BLOCKS;
    packer->block_k = side->staged ? plan->kc : p->k;
    packer->any_k = p->any_k && side->staged;
    if (is_a) /* only a panel's k can vary, so then each chunk is one */
        packer->width = packer->any_k ? (int)plan->chunk : 0;
    else
        packer->width = plan->method == DNL_METHOD_DOT ? 0 : plan->tile.nr;
    packer->joined = is_a && dnl_joins_rows(p, plan) && packer->block_k == p->k;
    dnl_lay_out_pack(packer, is_a ? format.a : format.b, format.group, s->backend->lanes);
    dnl_build_packer(s->backend, packer);

    if (side->staged) {
        side->buffer = dnl_max(c->worker_bytes, DNL_CACHE_LINE);
        c->worker_bytes = side->buffer + dnl_packed_bytes(packer, is_a ? plan->chunk : plan->nc);
    } else {
        side->source = packer->to;
        side->source_width = packer->width;
        if (!c->has_terms)
            dnl_prepack_side(s, c, index, side);
    }
    return packer->to;
}

/* ---- Kernels --------------------------------------------------------------------------------- */

/* Builds the sides, and describes the product as one call over all of c's m, n and k. */
DNL_COLD static void dnl_describe_product(dnl_setup *s, dnl_contraction *c, const dnl_problem *p,
                                          const dnl_output *out, dnl_program *program,
                                          dnl_kernel_desc *desc)
{
    const dnl_plan *plan = &c->plan;
    dnl_view a = dnl_build_side(s, c, p, DNL_SLOT_A), b = dnl_build_side(s, c, p, DNL_SLOT_B);
    dnl_describe_kernel(desc, plan->method, &c->m, &c->n, program);
    dnl_use_output(s, desc, &plan->tile, *out, program);
    dnl_use_tile(desc, &plan->tile);

    dnl_layout a_layout = {a.line, a.k, plan->a != DNL_READ_IN_PLACE};
    dnl_layout b_layout = {b.k, b.line,
                           plan->b != DNL_READ_IN_PLACE && plan->method != DNL_METHOD_DOT};
    desc->layout[DNL_SLOT_A] = a_layout;
    desc->layout[DNL_SLOT_B] = b_layout;
    desc->b_panel = b.leap * plan->tile.nr;
    desc->k = dnl_kernel_k(plan, p->k);
    desc->turned = plan->turned;
    desc->interleaves_b = plan->b == DNL_READ_IN_PLACE && plan->method == DNL_METHOD_BROADCAST &&
                          desc->format.group > 1;
    desc->row_counts = p->any_m              ? DNL_ROWS_ANY
                       : plan->chunk == p->m ? DNL_ROWS_EXACT
                                             : DNL_ROWS_BLOCKS;
}

/* Builds only the kernels that some run will call. `desc` has all that they share. */
DNL_COLD static void dnl_build_product_kernels(dnl_setup *s, dnl_contraction *c,
                                               dnl_kernel_desc *desc)
{
    const dnl_plan *plan = &c->plan;
    const dnl_program *epilogue = desc->program;
    int seed = desc->seed;
    dnl_step steps[2];
    dnl_program keep = dnl_program_in(steps, DNL_COUNT(steps));
    dnl_lane_store(&keep, dnl_place_of(DNL_SLOT_PARTIAL, DNL_S32), dnl_lane_input(&keep));

    int64_t k = c->k.size, last_k = c->k.dynamic ? 0 : k % plan->kc;
    bool ends_short = last_k > 0 || k == 0;
    for (int variant = 0; variant < 8; variant++) {
        bool last_cols = variant & 4, is_short = variant & 2, finishes = variant & 1;
        bool unfinished =
            is_short ? ends_short && (c->k_batch.rank > 0 || plan->splits > 1) : desc->resumes;
        desc->cols = last_cols ? c->n.size % plan->nc : plan->nc;
        desc->k = dnl_kernel_k(plan, c->k.dynamic ? 1 : is_short ? last_k : plan->kc);
        desc->program = finishes ? epilogue : &keep;
        desc->seed = finishes ? seed : 0;
        if (desc->cols > 0 && (finishes ? plan->splits == 1 && is_short == ends_short : unfinished))
            s->backend->build(s->backend, desc, &c->kernels[last_cols][is_short][finishes]);
    }
    desc->program = epilogue;
    desc->seed = seed;
    desc->b_source_row = 0;
    if (plan->rows_without_packing[1] > 0) {
        dnl_layout in_place = {c->b.source.k, c->b.source.line, false};
        desc->layout[DNL_SLOT_B] = in_place;
        desc->b_panel = in_place.col * desc->nr;
        desc->cols = plan->nc;
        desc->k = k;
        dnl_build_full_and_last(s, desc, c->n.size, c->in_place);
    }
    if (plan->splits > 1) {
        desc->cols = c->n.size;
        desc->k = 0;
        desc->batch = DNL_BATCH_SINGLE;
        desc->prefetch_rate = 0;
        s->backend->build(s->backend, desc, &c->finish);
    }
}

/* Lays out the partial sums after the staging buffers, and returns the scratch that the stage
 * needs. */
DNL_COLD static int64_t dnl_lay_out_partials(const dnl_setup *s, dnl_contraction *c, int64_t steps)
{
    const dnl_plan *plan = &c->plan;
    c->split_blocks = dnl_div_up(steps, plan->splits);
    c->partial_row = 4 * dnl_round_up(plan->splits > 1 ? c->n.size : plan->nc, s->backend->lanes);
    if (plan->splits > 1) {
        c->split_bytes = dnl_round_up(c->m.size * c->partial_row, DNL_CACHE_LINE);
    } else if (steps > 1) {
        c->partial_offset = dnl_max(c->worker_bytes, DNL_CACHE_LINE);
        c->worker_bytes =
            c->partial_offset + dnl_round_up(plan->mc * c->partial_row, DNL_CACHE_LINE);
    }
    return plan->workers * c->worker_bytes + plan->splits * c->split_bytes;
}

static void dnl_report_plan(dnl_info *info, const dnl_plan *plan, int64_t tasks)
{
    info->algorithm = plan->method == DNL_METHOD_BROADCAST ? "broadcast"
                      : plan->method == DNL_METHOD_DOT     ? "dot"
                                                           : "tiles";
    info->mr = plan->tile.mr;
    info->nr = plan->tile.nr;
    info->mc = plan->mc;
    info->nc = plan->nc;
    info->kc = plan->kc;
    info->splits = plan->splits;
    info->tasks = tasks;
}

/* `desc` comes from dnl_describe_product. */
DNL_COLD static void dnl_add_driver(dnl_setup *s, dnl_contraction *c, const dnl_problem *p,
                                    dnl_kernel_desc desc)
{
    const dnl_plan *plan = &c->plan;
    int64_t steps = dnl_max(dnl_div_up(p->k, plan->kc), 1) * p->k_batch;
    int64_t scratch = dnl_lay_out_partials(s, c, steps);
    dnl_layout partial = {c->partial_row, 4, true};
    desc.layout[DNL_SLOT_PARTIAL] = partial;
    desc.partial_step = c->split_bytes;
    desc.resumes = steps > 1 || plan->splits > 1;

    desc.batch = p->any_k ? DNL_BATCH_STRIDED : DNL_BATCH_SINGLE; /* a term for each group of k */
    desc.prefetch_rate = plan->prefetch_rate;

    desc.b_source_row = plan->kernel_packs_b ? c->b.source.k : 0;
    dnl_build_product_kernels(s, c, &desc);

    dnl_contraction_job job = {c, NULL, p->m, p->k, 0, 0, 0, 0, 0, 0};
    dnl_count_tasks(&job);
    if (c->route.dst == DNL_SLOT_DST)
        dnl_report_plan(&s->op->info, plan, job.tasks);

    bool one_call_a_point = job.tasks == p->batch && c->batch.rank <= 1 && plan->chunk == p->m &&
                            !desc.resumes && !p->any_k && !c->has_terms &&
                            plan->prefetch_rate == 0 && plan->workers == 1 &&
                            plan->rows_without_packing[1] == 0;
    if (!one_call_a_point || scratch > DNL_SMALL_SCRATCH_BYTES ||
        c->route.constant != DNL_NO_SLOT) {
        dnl_add_stage(s, dnl_run_contraction, c, c->route.constant, scratch);
        return;
    }
    c->whole.run = dnl_run_small_contraction;
    c->whole.state = c;
    bool bare = scratch == 0 && p->batch == 1;
    dnl_add_single_call(s, bare ? &c->kernels[0][p->k == 0][1] : &c->whole, c->route, &c->m);
}

static void dnl_build_contraction(dnl_setup *s, dnl_contraction *c, const dnl_problem *p,
                                  const dnl_output *out)
{
    dnl_program program;
    dnl_kernel_desc desc;
    dnl_describe_product(s, c, p, out, &program, &desc);
    dnl_add_driver(s, c, p, desc);
}

/* The cycles that a contraction would take. */
DNL_COLD static double dnl_price_contraction(dnl_setup *s, dnl_space space, dnl_route route,
                                             const dnl_output *out)
{
    dnl_contraction *c = (dnl_contraction *)dnl_arena_take(&s->temporary, sizeof *c);
    dnl_problem p;
    if (!c || !dnl_simplify(&space))
        return 0;
    c->route = route;
    p.epilogue_steps = 0;
    dnl_orient(s, &space, out, c, &p);
    const double call = 70, trip = 2; /* through the sums, for each point of k_batch */
    double sums = (double)(p.m * dnl_div_up(p.n, s->backend->lanes));
    return (c->plan.cycles + call * (double)p.k_batch + trip * sums * (double)(p.k_batch - 1)) *
           (double)p.batch;
}

/* Plans a contraction, or returns null if there is nothing to do. dnl_build_contraction adds it. */
static dnl_contraction *dnl_plan_contraction(dnl_setup *s, dnl_space *space, dnl_route route,
                                             const dnl_output *out, dnl_problem *p)
{
    dnl_contraction *c = dnl_simplify(space) ? (dnl_contraction *)dnl_keep(s, sizeof *c) : NULL;
    if (!c)
        return NULL;
    c->route = route;
    p->epilogue_steps = dnl_output_program(s, out).count;
    dnl_orient(s, space, out, c, p);
    int available = route.constant == DNL_NO_SLOT ? s->workers : 1;
    dnl_choose_blocks(s->backend->cpu, p,
                      dnl_workers_for(c->plan.cycles * (double)p->batch, available), &c->plan);
    return c;
}

#endif

/* ================================================================================================
 * src/ops/product.h
 * ============================================================================================= */

/* What matmul and inner product share: the types that they take, and the sums of one factor alone
 * that zero points and the bias gradient need. */
#ifndef DNL_OPS_PRODUCT_H
#define DNL_OPS_PRODUCT_H

static bool dnl_check_factor_types(dnl_setup *s, dnl_type src, dnl_type weights)
{
    bool supported = src == DNL_F32    ? weights != DNL_S32
                     : src == DNL_BF16 ? weights != DNL_S32 && weights != DNL_F32
                     : src == DNL_F16  ? weights == DNL_F16
                     : dnl_is_fp8(src) ? dnl_is_fp8(weights)
                                       : dnl_is_int8(src) && dnl_is_int8(weights);
    return supported ||
           DNL_REFUSE(
               s,
               "src of type %s cannot be multiplied by weights of type %s; supported are f32 "
               "by any but s32, bf16 by any but f32 and s32, f16 by f16, fp8 by fp8, and s8 "
               "or u8 by s8 or u8",
               dnl_type_name(src), dnl_type_name(weights));
}

static inline dnl_type dnl_sum_type(dnl_type factor)
{
    return dnl_is_integer(factor) ? DNL_S32 : DNL_F32;
}

static dnl_type dnl_default_dst_type(dnl_type src, const dnl_quantization *quantization)
{
    return dnl_has_scales(quantization) ? DNL_F32 : dnl_is_integer(src) ? DNL_S32 : src;
}

/* A factor's scale must be the same for everything that one of its lines contributes to. */
static bool dnl_check_constant_along(dnl_setup *s, int slot, const char *name, int from_last,
                                     const char *direction)
{
    const dnl_tensor *tensor = &s->operands[slot].tensor;
    if (slot && tensor->rank >= from_last && tensor->shape[tensor->rank - from_last] > 1)
        return DNL_REFUSE(s, "%s has shape %s, but must be the same along each %s of dst", name,
                          dnl_shape_text(tensor).text, direction);
    return true;
}

/* The tensors of a forward product. */
typedef struct dnl_forward {
    const dnl_tensor *src, *weights, *bias;
    const dnl_post *post;
    const dnl_quantization *quantization;
} dnl_forward;

/* Gives them all slots, after dst's, and describes the output. */
DNL_COLD static bool dnl_add_forward(dnl_setup *s, const dnl_forward *f, const dnl_tensor *dst,
                                     dnl_route *route, dnl_output *out)
{
    if (!dnl_check_factor_types(s, f->src->type, f->weights->type) ||
        !dnl_add_written(s, dst, "dst", DNL_FIELD(dst), &route->dst))
        return false;
    route->a = dnl_add_tensor(s, f->src, DNL_FIELD(src));
    route->b = dnl_add_tensor(s, f->weights, DNL_FIELD(weights));
    *out = dnl_plain_output(s, dnl_sum_type(f->src->type), dst->type);
    out->of_bf16 = f->src->type == DNL_BF16;
    if (!dnl_add_bias(s, f->bias, out) || !dnl_add_post_ops(s, f->post, false, out) ||
        !dnl_add_quantization(s, f->quantization, f->src->type, f->weights->type, out))
        return false;
    route->slots = s->op->slots;
    route->constant = DNL_NO_SLOT;
    return true;
}

static bool dnl_check_matrix_quantization(dnl_setup *s, const dnl_output *out)
{
    return dnl_check_constant_along(s, out->src_scale, "src_scale", 1, "row") &&
           dnl_check_constant_along(s, out->src_zero, "src_zero_point", 1, "row") &&
           dnl_check_constant_along(s, out->weights_scale, "weights_scale", 2, "column") &&
           dnl_check_constant_along(s, out->weights_zero, "weights_zero_point", 2, "column");
}

/* Adds the stage that sums the slot route.b over the space's reduced dimensions, as a product with
 * ones. */
DNL_COLD static void dnl_add_summation(dnl_setup *s, dnl_space *space, dnl_route route,
                                       const dnl_output *out)
{
    static const float one = 1;
    static const uint8_t integer_one = 1;
    dnl_type type = dnl_slot_type(s, &route, route.b);
    route.a = dnl_add_slot(s, DNL_FROM_OP, DNL_NO_FIELD);
    s->op->bindings[route.a].memory = dnl_is_integer(type) ? (char *)&integer_one : (char *)&one;
    /* Integers of opposite signs multiply without a shift. */
    s->operands[route.a].tensor.type = type == DNL_S8 ? DNL_U8 : type == DNL_U8 ? DNL_S8 : DNL_F32;

    dnl_problem problem;
    dnl_contraction *c = dnl_plan_contraction(s, space, route, out, &problem);
    if (c)
        dnl_build_contraction(s, c, &problem, out);
}

/* Sums one factor of a planned contraction along k, and returns the slot where its epilogue finds
 * the result. That happens once for a constant, and otherwise at the start of each run. */
DNL_COLD static int dnl_add_factor_sums(dnl_setup *s, dnl_contraction *c, int side)
{
    int factor = side == DNL_SLOT_A ? c->route.a : c->route.b, slot = s->op->slots;
    bool constant = dnl_is_constant(s, factor);
    dnl_dim *dims[2 + 2 * DNL_COUNT(c->batch.dim)] = {&c->k, side == DNL_SLOT_A ? &c->m : &c->n};
    int count = 2;
    for (int i = 0; i < c->batch.rank + c->k_batch.rank; i++)
        dims[count++] = i < c->batch.rank ? &c->batch.dim[i] : &c->k_batch.dim[i - c->batch.rank];

    dnl_space space;
    space.rank = 0;
    int64_t bytes = 4;
    for (int i = 0; i < count; i++) {
        dnl_dim *dim = dims[i];
        if (!dim->reduced && dim->stride[side] == 0)
            continue;
        dnl_dim *copy = dnl_add_dim(&space, dim->size, dim->reduced);
        copy->dynamic = constant ? 0 : dim->dynamic;
        copy->stride[DNL_SLOT_B] = dim->stride[side];
        if (!dim->reduced) {
            copy->stride[DNL_SLOT_DST] = dim->stride[slot] = bytes;
            bytes *= dim->size;
        }
    }

    dnl_add_intermediate(s, bytes, constant);
    s->operands[slot].held.type = DNL_S32;
    c->route.slots = s->op->slots;
    dnl_output out = dnl_plain_output(s, DNL_S32, DNL_S32);
    dnl_route route = {0, constant ? (int)DNL_SLOT_NEW : factor, slot, DNL_SLOT_FREE,
                       constant ? factor : (int)DNL_NO_SLOT};
    dnl_add_summation(s, &space, route, &out);
    return slot;
}

/* Adds a product, and whatever sums its zero points need. The space has dst's `rank` dimensions
 * first, and the strides of A and B. */
DNL_COLD static void dnl_add_product(dnl_setup *s, dnl_space *space, int rank, dnl_route route,
                                     dnl_output *out)
{
    dnl_attach_operands(s, space, rank);
    dnl_problem problem;
    dnl_contraction *c = dnl_plan_contraction(s, space, route, out, &problem);
    if (!c)
        return;
    out->src_shift = dnl_shift_between(problem.a.view.type, c->plan.tile.format.a);
    out->depth = problem.k * problem.k_batch;
    if (out->depth > 0 && (out->src_zero || out->src_shift))
        out->weights_sums = dnl_add_factor_sums(s, c, DNL_SLOT_B);
    if (out->depth > 0 && out->weights_zero)
        out->src_sums = dnl_add_factor_sums(s, c, DNL_SLOT_A);
    dnl_build_contraction(s, c, &problem, out);
}

#endif

/* ================================================================================================
 * src/ops/backward.h
 * ============================================================================================= */

/* What the backward passes of every layer share: their checks, and their slots. */
#ifndef DNL_OPS_BACKWARD_H
#define DNL_OPS_BACKWARD_H

static bool dnl_check_pass(dnl_setup *s, const dnl_pass *pass)
{
    if (!DNL_CHECK_ENUM(*pass, "pass", DNL_BACKWARD, s->error))
        return false;
    if (*pass == DNL_BACKWARD)
        return DNL_REFUSE(s, "pass DNL_BACKWARD is for an RNN; use DNL_BACKWARD_DATA and "
                             "DNL_BACKWARD_WEIGHTS");
    return true;
}

static bool dnl_check_gradient_type(dnl_setup *s, const dnl_tensor *tensor, const char *name)
{
    return !dnl_is_integer(tensor->type) ||
           DNL_REFUSE(s, "%s has type %s; backward passes support f32, bf16, f16 and fp8", name,
                      dnl_type_name(tensor->type));
}

/* The checked tensors of a layer, for a backward pass. */
typedef struct dnl_backward {
    dnl_pass pass;
    const dnl_tensor *src, *weights, *dst;
    const dnl_post *post;
    const dnl_quantization *quantization;
} dnl_backward;

/* Gives slots to the gradient that the pass writes, to diff_dst as A and the other factor as B. */
DNL_COLD static bool dnl_add_backward(dnl_setup *s, const dnl_backward *b, dnl_route *route,
                                      dnl_output *out)
{
    bool of_data = b->pass == DNL_BACKWARD_DATA;
    const dnl_tensor *written = of_data ? b->src : b->weights;
    if (!dnl_check_gradient_type(s, b->src, "src") ||
        !dnl_check_gradient_type(s, b->weights, "weights") ||
        !dnl_check_gradient_type(s, b->dst, "dst") ||
        !dnl_add_written(s, written, of_data ? "src" : "weights",
                         of_data ? DNL_FIELD(diff_src) : DNL_FIELD(diff_weights), &route->dst))
        return false;
    route->a = dnl_add_tensor(s, b->dst, DNL_FIELD(diff_dst));
    route->b = of_data ? dnl_add_tensor(s, b->weights, DNL_FIELD(weights))
                       : dnl_add_tensor(s, b->src, DNL_FIELD(src));

    /* With no types, any quantization is refused. */
    *out = dnl_plain_output(s, DNL_F32, DNL_NO_TYPE);
    if (!dnl_add_quantization(s, b->quantization, DNL_NO_TYPE, DNL_NO_TYPE, out))
        return false;
    out->type = written->type;
    out->of_bf16 = b->dst->type == DNL_BF16;
    if (!dnl_add_post_ops(s, b->post, true, out))
        return false;
    route->slots = s->op->slots;
    route->constant = DNL_NO_SLOT;
    return true;
}

/* Sets `slot` to that of the bias's gradient, or to DNL_NO_SLOT if there is no bias. */
static bool dnl_add_bias_gradient_slot(dnl_setup *s, const dnl_tensor *bias, int *slot)
{
    *slot = DNL_NO_SLOT;
    if (!dnl_is_given(bias)) {
        dnl_add_absent(s, DNL_FIELD(diff_bias));
        return true;
    }
    for (int i = DNL_SLOT_FREE; i < s->op->slots; i++) /* see dnl_bias_gradient_output */
        s->operands[i].read_again = dnl_elements(&s->operands[i].tensor) == 1;
    return dnl_check_tensor(bias, "bias", s->error) && dnl_check_gradient_type(s, bias, "bias") &&
           dnl_add_written(s, bias, "bias", DNL_FIELD(diff_bias), slot);
}

/* The bias's gradient gets those post-ops of the weights' that mean the same for any shape. */
DNL_COLD static dnl_output dnl_bias_gradient_output(const dnl_output *weights, dnl_type type)
{
    dnl_output out = *weights;
    out.type = type;
    for (int i = 0; i < DNL_MAX_POST; i++)
        if (out.post_operand[i] && dnl_elements(&out.post[i]->operand) != 1)
            out.post[i] = NULL;
    return out;
}

#endif

/* ================================================================================================
 * src/ops/matmul.h
 * ============================================================================================= */

/* Matmul: a contraction with batch dimensions. */
#ifndef DNL_OPS_MATMUL_H
#define DNL_OPS_MATMUL_H

static bool dnl_check_matrix(dnl_setup *s, const dnl_tensor *tensor, const char *name)
{
    if (!dnl_check_tensor(tensor, name, s->error))
        return false;
    return tensor->rank >= 2 ||
           DNL_REFUSE(s, "%s has rank %d, but needs at least 2", name, tensor->rank);
}

/* Checks the factors, and completes dst. */
DNL_COLD static bool dnl_matmul_dst(dnl_setup *s, const dnl_forward *f, const dnl_tensor *given,
                                    dnl_tensor *dst)
{
    const dnl_tensor *src = f->src, *weights = f->weights;
    if (!dnl_check_matrix(s, src, "src") || !dnl_check_matrix(s, weights, "weights"))
        return false;
    int64_t columns = src->shape[src->rank - 1], rows = weights->shape[weights->rank - 2];
    if (columns != rows)
        return DNL_REFUSE(s, "src has %lld columns, weights have %lld rows", (long long)columns,
                          (long long)rows);

    dnl_tensor result;
    DNL_CLEAR(result);
    result.type = dnl_default_dst_type(src->type, f->quantization);
    result.rank = (int)dnl_max(src->rank, weights->rank);
    result.shape[result.rank - 2] = src->shape[src->rank - 2];
    result.shape[result.rank - 1] = weights->shape[weights->rank - 1];
    for (int i = 3; i <= result.rank; i++) {
        int64_t a = i <= src->rank ? src->shape[src->rank - i] : 1;
        int64_t b = i <= weights->rank ? weights->shape[weights->rank - i] : 1;
        if (a != b && a != 1 && b != 1)
            return DNL_REFUSE(s, "the batch dimensions of src %s and weights %s do not broadcast",
                              dnl_shape_text(src).text, dnl_shape_text(weights).text);
        result.shape[result.rank - i] = a == 1 ? b : a;
    }
    return dnl_infer_output(s, given, &result, "dst", dst);
}

/* dst's dimensions and then k, with the strides of the two factors. */
DNL_COLD static void dnl_matmul_space(const dnl_setup *s, const dnl_route *route, dnl_space *space)
{
    const dnl_tensor *src = &s->operands[route->a].tensor, *dst = &s->operands[route->dst].tensor;
    dnl_start_space(space, dst);
    dnl_attach(space, dst->rank, DNL_SLOT_A, src);
    dnl_attach(space, dst->rank, DNL_SLOT_B, &s->operands[route->b].tensor);
    dnl_dim *m = &space->dim[dst->rank - 2], *n = m + 1;
    dnl_dim *k = dnl_add_dim(space, src->shape[src->rank - 1], true);
    k->stride[DNL_SLOT_A] = n->stride[DNL_SLOT_A];
    k->stride[DNL_SLOT_B] = m->stride[DNL_SLOT_B];
    n->stride[DNL_SLOT_A] = m->stride[DNL_SLOT_B] = 0;
}

DNL_COLD static bool dnl_matmul_recipe(dnl_setup *s, const void *descriptor)
{
    const dnl_matmul_desc *desc = (const dnl_matmul_desc *)descriptor;
    dnl_forward forward = {&desc->src, &desc->weights, &desc->bias, desc->post,
                           &desc->quantization};
    dnl_tensor dst;
    dnl_route route;
    dnl_output out;
    if (!dnl_matmul_dst(s, &forward, &desc->dst, &dst) ||
        !dnl_add_forward(s, &forward, &dst, &route, &out) ||
        !dnl_check_matrix_quantization(s, &out))
        return false;

    dnl_space space;
    dnl_matmul_space(s, &route, &space);
    if (desc->dynamic) {
        space.dim[dst.rank - 2].dynamic = 1;
        s->op->max_batch = dst.shape[dst.rank - 2];
    }
    dnl_add_product(s, &space, dst.rank, route, &out);
    return true;
}

DNNL_LITE_API dnl_op *dnl_matmul(const dnl_matmul_desc *desc, dnl_error *error)
{
    return dnl_create("matmul", dnl_matmul_recipe, desc, desc ? &desc->options : NULL, error);
}

#endif

/* ================================================================================================
 * src/ops/inner_product.h
 * ============================================================================================= */

/* Inner product. A layer has three kinds of dimension, and each of its tensors has two of them:
 *
 *                  batch   outputs   inputs
 *     src            x                 x
 *     weights                 x        x
 *     dst            x        x
 *
 * Each pass writes one tensor, by summing the product of the other two over the kind that it lacks.
 * So all three are the same contraction, and none needs a transposed copy. */
#ifndef DNL_OPS_INNER_PRODUCT_H
#define DNL_OPS_INNER_PRODUCT_H

typedef struct dnl_layer {
    dnl_tensor src, weights, dst; /* with explicit strides */
} dnl_layer;

/* Sees weights of shape [outputs, C * H * W] as [outputs, C, H, W]. */
DNL_COLD static dnl_tensor dnl_unflattened(const dnl_tensor *weights, const dnl_tensor *src)
{
    dnl_tensor view = *weights;
    int64_t stride = weights->shape[1] > 1 ? weights->strides[1] : 0;
    view.rank = src->rank;
    for (int i = src->rank - 1; i >= 1; i--) {
        view.shape[i] = src->shape[i];
        view.strides[i] = stride;
        stride *= src->shape[i];
    }
    return view;
}

DNL_COLD static bool dnl_check_layer(dnl_setup *s, const dnl_inner_product_desc *desc,
                                     dnl_layer *layer)
{
    const dnl_tensor *src = &desc->src, *weights = &desc->weights;
    if (!dnl_check_matrix(s, src, "src") || !dnl_check_matrix(s, weights, "weights"))
        return false;
    dnl_tensor features = *src;
    features.shape[0] = 1;
    if (weights->rank == 2 && weights->shape[1] != dnl_elements(&features))
        return DNL_REFUSE(s, "src has %lld features, weights expect %lld",
                          (long long)dnl_elements(&features), (long long)weights->shape[1]);
    features.shape[0] = weights->shape[0];
    if (weights->rank > 2 && !dnl_same_shape(weights, &features))
        return DNL_REFUSE(s, "src has shape %s, which does not suit weights of shape %s",
                          dnl_shape_text(src).text, dnl_shape_text(weights).text);

    layer->src = dnl_explicit(*src);
    layer->weights = dnl_explicit(*weights);
    dnl_tensor result = DNL_TENSOR(dnl_default_dst_type(src->type, &desc->quantization),
                                   src->shape[0], weights->shape[0]);
    return dnl_infer_output(s, &desc->dst, &result, "dst", &layer->dst);
}

/* The dimensions of the tensor that the pass writes, and then those that it sums over. */
DNL_COLD static void dnl_layer_space(const dnl_layer *layer, dnl_pass pass, bool dynamic,
                                     dnl_space *space)
{
    enum { BATCH, OUTPUTS, INPUTS };
    /* clang-format off */
    static const struct { int order[3], src, weights, dst; } passes[] = {
        {{BATCH, OUTPUTS, INPUTS}, DNL_SLOT_A,   DNL_SLOT_B,   DNL_SLOT_DST},
        {{BATCH, INPUTS, OUTPUTS}, DNL_SLOT_DST, DNL_SLOT_B,   DNL_SLOT_A},
        {{OUTPUTS, INPUTS, BATCH}, DNL_SLOT_B,   DNL_SLOT_DST, DNL_SLOT_A},
    };
    /* clang-format on */
    const dnl_tensor *src = &layer->src, *dst = &layer->dst;
    dnl_tensor weights =
        layer->weights.rank == 2 ? dnl_unflattened(&layer->weights, src) : layer->weights;
    space->rank = 0;
    for (int place = 0; place < 3; place++) {
        int kind = passes[pass].order[place];
        for (int i = kind == INPUTS; i < (kind == INPUTS ? src->rank : 1); i++) {
            dnl_dim *dim =
                dnl_add_dim(space, kind == OUTPUTS ? weights.shape[0] : src->shape[i], place == 2);
            dim->dynamic = dynamic && kind == BATCH;
            dim->stride[passes[pass].src] = kind == OUTPUTS ? 0 : dnl_byte_stride(src, i);
            dim->stride[passes[pass].weights] = kind == BATCH ? 0 : dnl_byte_stride(&weights, i);
            dim->stride[passes[pass].dst] = kind == INPUTS ? 0 : dnl_byte_stride(dst, kind);
        }
    }
}

static bool dnl_layer_forward(dnl_setup *s, const dnl_inner_product_desc *desc,
                              const dnl_layer *layer, dnl_space *space)
{
    dnl_forward forward = {&desc->src, &desc->weights, &desc->bias, desc->post,
                           &desc->quantization};
    dnl_route route;
    dnl_output out;
    if (!dnl_add_forward(s, &forward, &layer->dst, &route, &out) ||
        !dnl_check_matrix_quantization(s, &out))
        return false;
    dnl_add_product(s, space, 2, route, &out);
    return true;
}

/* diff_bias is the sum of diff_dst over the batch. */
DNL_COLD static bool dnl_add_bias_gradient(dnl_setup *s, const dnl_inner_product_desc *desc,
                                           const dnl_layer *layer, dnl_route route,
                                           const dnl_output *weights_out)
{
    const dnl_tensor *bias = &desc->bias, *dst = &layer->dst;
    if (!dnl_add_bias_gradient_slot(s, bias, &route.dst))
        return false;
    if (route.dst == DNL_NO_SLOT)
        return true;
    if (!dnl_check_broadcast(s, bias, "bias", dst))
        return false;
    route.b = route.a;

    dnl_space space;
    dnl_start_space(&space, dst);
    dnl_attach(&space, 2, DNL_SLOT_B, dst);
    dnl_attach(&space, 2, DNL_SLOT_DST, &s->operands[route.dst].tensor);
    for (int i = 0; i < 2; i++)
        space.dim[i].reduced = i + bias->rank < 2 || bias->shape[i + bias->rank - 2] == 1;
    space.dim[0].dynamic = desc->dynamic;
    dnl_output out = dnl_bias_gradient_output(weights_out, bias->type);
    dnl_add_summation(s, &space, route, &out);
    return true;
}

/* The post-ops' operands beside flattened weights are flattened too. */
DNL_COLD static void dnl_unflatten_operands(dnl_setup *s, const dnl_layer *layer)
{
    for (int slot = DNL_SLOT_FREE; slot < s->op->slots; slot++) {
        dnl_tensor *held = &s->operands[slot].held, matrix = layer->weights;
        if (!s->operands[slot].elementwise)
            continue;
        matrix.type = held->type;
        for (int i = 0; i < 2; i++)
            matrix.strides[i] =
                dnl_byte_stride(held, i + held->rank - 2) / dnl_type_size(held->type);
        *held = dnl_unflattened(&matrix, &layer->src);
    }
}

DNL_COLD static bool dnl_layer_backward(dnl_setup *s, const dnl_inner_product_desc *desc,
                                        const dnl_layer *layer, dnl_space *space)
{
    dnl_backward backward = {desc->pass,  &layer->src, &layer->weights,
                             &layer->dst, desc->post,  &desc->quantization};
    dnl_route route;
    dnl_output out;
    if (!dnl_add_backward(s, &backward, &route, &out))
        return false;
    bool of_weights = desc->pass == DNL_BACKWARD_WEIGHTS;
    if (of_weights && layer->weights.rank == 2)
        dnl_unflatten_operands(s, layer);
    dnl_add_product(s, space, layer->src.rank, route, &out);
    return !of_weights || dnl_add_bias_gradient(s, desc, layer, route, &out);
}

DNL_COLD static bool dnl_inner_product_recipe(dnl_setup *s, const void *descriptor)
{
    const dnl_inner_product_desc *desc = (const dnl_inner_product_desc *)descriptor;
    dnl_layer layer;
    if (!dnl_check_pass(s, &desc->pass) || !dnl_check_layer(s, desc, &layer))
        return false;
    if (desc->dynamic)
        s->op->max_batch = layer.src.shape[0];
    dnl_space space;
    dnl_layer_space(&layer, desc->pass, desc->dynamic, &space);
    return desc->pass == DNL_FORWARD ? dnl_layer_forward(s, desc, &layer, &space)
                                     : dnl_layer_backward(s, desc, &layer, &space);
}

DNNL_LITE_API dnl_op *dnl_inner_product(const dnl_inner_product_desc *desc, dnl_error *error)
{
    return dnl_create("inner product", dnl_inner_product_recipe, desc, desc ? &desc->options : NULL,
                      error);
}

#endif

/* ================================================================================================
 * src/ops/map.h
 * ============================================================================================= */

/* dnl_map: dst = post(src). */
#ifndef DNL_OPS_MAP_H
#define DNL_OPS_MAP_H

DNL_COLD static void dnl_write_map(dnl_program *p, dnl_value element, const void *output)
{
    dnl_output out = *(const dnl_output *)output;
    if (out.src_zero) {
        element =
            dnl_lane_binary(p, DNL_LANE_ISUB, element, dnl_load_operand(p, &out, out.src_zero));
        out.sum_type = DNL_S32;
    }
    out.of_bf16 = dnl_needs_floats(&out); /* a map keeps subnormals even so */
    dnl_write_output(p, &out, element);
}

DNL_COLD static bool dnl_map_recipe(dnl_setup *s, const void *descriptor)
{
    const dnl_map_desc *desc = (const dnl_map_desc *)descriptor;
    if (!dnl_check_tensor(&desc->src, "src", s->error))
        return false;
    dnl_tensor result, dst;
    DNL_CLEAR(result);
    const dnl_tensor *shaped = desc->dst.rank > 0 ? &desc->dst : &desc->src;
    result.type = dnl_has_scales(&desc->quantization) ? DNL_F32 : desc->src.type;
    result.rank = shaped->rank;
    memcpy(result.shape, shaped->shape, sizeof result.shape);

    dnl_route route = {0, 0, 0, 0, DNL_NO_SLOT};
    if (!dnl_infer_output(s, &desc->dst, &result, "dst", &dst) ||
        !dnl_add_written(s, &dst, "dst", DNL_FIELD(dst), &route.dst) ||
        !dnl_add_operand(s, &desc->src, "src", DNL_FIELD(src), &route.a))
        return false;
    dnl_output out = dnl_plain_output(s, desc->src.type, dst.type);
    if (!dnl_add_post_ops(s, desc->post, false, &out) ||
        !dnl_add_quantization(s, &desc->quantization, desc->src.type, DNL_NO_TYPE, &out))
        return false;
    if (desc->dynamic && dst.rank == 0)
        return DNL_REFUSE(s, "dynamic is set, but dst has no dimensions");

    dnl_space space;
    dnl_start_space(&space, &dst);
    dnl_attach_operands(s, &space, dst.rank);
    dnl_attach(&space, dst.rank, DNL_SLOT_A, &s->operands[route.a].held);
    if (desc->dynamic) {
        space.dim[0].dynamic = 1;
        s->op->max_batch = dst.shape[0];
    }
    route.b = route.a;
    route.slots = s->op->slots;
    dnl_map_program program = {desc->src.type, dnl_write_map, &out};
    dnl_add_mapper(s, &space, route, program);
    return true;
}

DNNL_LITE_API dnl_op *dnl_map(const dnl_map_desc *desc, dnl_error *error)
{
    return dnl_create("map", dnl_map_recipe, desc, desc ? &desc->options : NULL, error);
}

#endif

/* ================================================================================================
 * src/ops/conv/problem.h
 * ============================================================================================= */

/* The one problem that every pass of convolution is turned into: a forward convolution in three
 * dimensions, on strided views. Along each axis,
 *
 *     dst[o] = sum over taps t of weights[t] * src[o * stride + t * dilation - pad]
 *
 * where src is zero outside its size, and pad may be negative. */
#ifndef DNL_OPS_CONV_PROBLEM_H
#define DNL_OPS_CONV_PROBLEM_H

enum { DNL_Z, DNL_Y, DNL_X, DNL_AXES };

typedef struct dnl_axis {
    int64_t in, out, taps, stride, dilation, pad;
    int64_t src_stride, tap_stride; /* bytes */
} dnl_axis;

/* A width that follows a run's length: (length * times + plus) / over, and at least 0. */
typedef struct dnl_width_rule {
    int64_t times, plus, over;
} dnl_width_rule;

typedef struct dnl_conv_problem {
    dnl_route route; /* src is A, and the weights are B */
    dnl_type src_type, weights_type, dst_type;
    int64_t groups, inputs, outputs; /* the channels of one group */
    dnl_axis axis[DNL_AXES];
    int64_t src_channel, weights_group, weights_input, weights_output; /* strides */

    /* dst's dimensions, with its strides and those of the epilogue's operands. The batch has src's
     * too. */
    dnl_dim batch, channel, pixel[DNL_AXES];
    int64_t offset[DNL_MAX_SLOTS]; /* of the views, from the slots */

    bool has_zero_point, dynamic_width;
    dnl_width_rule in_width, out_width;
} dnl_conv_problem;

static inline int64_t dnl_width_for(dnl_width_rule rule, int64_t length)
{
    return dnl_max(length * rule.times + rule.plus, 0) / rule.over;
}

static inline int64_t dnl_conv_taps(const dnl_conv_problem *p)
{
    return p->axis[DNL_Z].taps * p->axis[DNL_Y].taps * p->axis[DNL_X].taps;
}

/* Whether any of `count` outputs from `first` has a tap outside a src of size `in`. */
static inline bool dnl_meets_padding(const dnl_axis *axis, int64_t in, int64_t first, int64_t count)
{
    return first * axis->stride < axis->pad ||
           (first + count - 1) * axis->stride + (axis->taps - 1) * axis->dilation - axis->pad >= in;
}

/* A width that varies may end in padding, even if the largest does not. */
DNL_COLD static bool dnl_has_padding(const dnl_conv_problem *p)
{
    for (const dnl_axis *axis = p->axis; axis < p->axis + DNL_AXES; axis++)
        if (dnl_meets_padding(axis, axis->in, 0, axis->out))
            return true;
    return p->dynamic_width;
}

/* Of src and dst together. */
DNL_COLD static double dnl_image_bytes(const dnl_setup *s, const dnl_conv_problem *p)
{
    return (double)dnl_extent_of(&s->operands[p->route.a].tensor).bytes +
           (double)dnl_extent_of(&s->operands[p->route.dst].tensor).bytes;
}

/* The sizes of one run. */
typedef struct dnl_conv_sizes {
    int64_t batch, in_width, out_width;
} dnl_conv_sizes;

/* Returns false if there is nothing to do. With no frame, the sizes are the largest. */
static inline bool dnl_size_conv(const dnl_conv_problem *p, const dnl_frame *frame,
                                 dnl_conv_sizes *sizes)
{
    bool varies = p->dynamic_width && frame;
    sizes->batch = dnl_size_in_run(&p->batch, frame);
    sizes->in_width = varies ? dnl_width_for(p->in_width, frame->length) : p->axis[DNL_X].in;
    sizes->out_width = varies ? dnl_width_for(p->out_width, frame->length) : p->axis[DNL_X].out;
    return !varies || (sizes->in_width > 0 && sizes->out_width > 0);
}

/* A plane is all the rows at one depth of one image. The next is one deeper, or in a flat image, in
 * the next image. */
static inline const dnl_dim *dnl_plane_dim(const dnl_conv_problem *p)
{
    return p->axis[DNL_Z].out > 1 ? &p->pixel[DNL_Z] : &p->batch;
}

/* A box of outputs, for some of the groups: part of a plane, or several whole ones. */
typedef struct dnl_box {
    int64_t image, z, y, x, group;
    int64_t planes, rows, width, groups;
} dnl_box;

/* Where a slot has the box's first element, with `output` as the channel in its first group. */
static inline int64_t dnl_box_offset(const dnl_conv_problem *p, const dnl_box *box, int64_t output,
                                     int slot)
{
    return p->offset[slot] + box->image * p->batch.stride[slot] +
           (box->group * p->outputs + output) * p->channel.stride[slot] +
           box->z * p->pixel[DNL_Z].stride[slot] + box->y * p->pixel[DNL_Y].stride[slot] +
           box->x * p->pixel[DNL_X].stride[slot];
}

static int64_t dnl_gcd(int64_t a, int64_t b)
{
    return b == 0 ? a : dnl_gcd(b, a % b);
}

/* A number whose product with `a` is 1 modulo `m`. The two have no common factor. */
DNL_COLD static int64_t dnl_modular_inverse(int64_t a, int64_t m)
{
    a %= m;
    return a <= 1 ? 1 : (1 + m * (a - dnl_modular_inverse(m, a))) / a;
}

/* The adjoint of an axis, which spreads each of its outputs over its inputs, is a convolution too,
 * if every stride-th input is taken apart from the rest. Those from `phase` meet only some of the
 * taps, in reverse. Returns the offset of the first of those. */
DNL_COLD static int64_t dnl_phase_of_adjoint(const dnl_axis *forward, int64_t phase,
                                             dnl_axis *adjoint)
{
    int64_t stride = forward->stride, common = dnl_gcd(stride, forward->dilation),
            every = stride / common;
    /* A tap is met if tap * dilation is phase + pad, modulo the stride. */
    int64_t wanted = (phase + forward->pad) % stride;
    int64_t first =
        wanted / common * dnl_modular_inverse(forward->dilation / common, every) % every;
    int64_t last = wanted % common == 0 && first < forward->taps
                       ? forward->taps - 1 - (forward->taps - 1 - first) % every
                       : -1;
    adjoint->in = forward->out;
    adjoint->out = dnl_div_up(forward->in - phase, stride);
    adjoint->taps = last < 0 ? 0 : last / every + 1;
    adjoint->stride = 1;
    adjoint->dilation = forward->dilation / common;
    adjoint->pad = (last * forward->dilation - phase - forward->pad) / stride;
    adjoint->tap_stride = adjoint->taps > 1 ? -every * forward->tap_stride : 0;
    return dnl_max(last, 0) * forward->tap_stride;
}

#endif

/* ================================================================================================
 * src/ops/conv/mover.h
 * ============================================================================================= */

/* Moves one row of an image, pixels by channels, through a lane program: into a patch, or from the
 * sums to dst. Whichever dimension is denser in the destination goes in the lanes.
 *
 * A kernel's number of columns is fixed, so there is one for each width that is expected. If others
 * may come, they are made up of powers of two. */
#ifndef DNL_OPS_CONV_MOVER_H
#define DNL_OPS_CONV_MOVER_H

enum {
    DNL_MOST_EXPECTED_WIDTHS = 4,
    DNL_WIDEST_PIECE = 64,
    DNL_MOST_WIDTHS = DNL_MOST_EXPECTED_WIDTHS + 7
};

/* A set of widths, largest first. */
typedef struct dnl_widths {
    int count;
    bool any; /* it has the powers of two */
    int64_t width[DNL_MOST_WIDTHS];
} dnl_widths;

static void dnl_insert_width(dnl_widths *set, int64_t width)
{
    int at = 0;
    while (at < set->count && set->width[at] > width)
        at++;
    if (at < set->count && set->width[at] == width)
        return;
    memmove(&set->width[at + 1], &set->width[at], (size_t)(set->count++ - at) * sizeof width);
    set->width[at] = width;
}

static void dnl_expect_any_width(dnl_widths *set, int64_t most)
{
    for (int64_t width = 1; width <= dnl_min(most, DNL_WIDEST_PIECE); width *= 2)
        dnl_insert_width(set, width);
    set->any = true;
}

static void dnl_expect_width(dnl_widths *set, int64_t width)
{
    if (width <= 0 || set->any)
        return;
    if (set->count < DNL_MOST_EXPECTED_WIDTHS)
        dnl_insert_width(set, width);
    for (int i = 0; i < set->count; i++)
        if (set->width[i] == width)
            return;
    dnl_expect_any_width(set, set->width[0]);
}

/* The widths of the blocks that a total is cut into. */
DNL_COLD static dnl_widths dnl_block_widths(int64_t total, int64_t block, bool any)
{
    dnl_widths set;
    DNL_CLEAR(set);
    dnl_expect_width(&set, block);
    if (any)
        dnl_expect_any_width(&set, block);
    dnl_expect_width(&set, total % dnl_max(block, 1));
    return set;
}

/* The planes of a channels-first image are moved a few at a time, row after row, so that each is a
 * stream that the hardware's prefetchers can follow. */
static int64_t dnl_channels_a_move(int64_t channels, int64_t channel_stride, int64_t pixel_stride)
{
    enum { STREAMS = 16, PAGE = 4096 };
    bool planes = dnl_abs(channel_stride) > dnl_max(dnl_abs(pixel_stride), PAGE);
    return planes ? dnl_min(channels, STREAMS) : channels;
}

typedef struct dnl_mover {
    bool pixels_in_lanes;
    int slots;
    dnl_widths widths;
    dnl_kernel kernels[DNL_MOST_WIDTHS];
    dnl_dim cols;
} dnl_mover;

/* Runs the kernels over `cols` columns. It leaves the call's slots somewhere along the way. */
static inline void dnl_run_in_pieces(const dnl_mover *m, dnl_call *call, int64_t cols)
{
    for (int i = 0; cols > 0;) {
        while (m->widths.width[i] > cols)
            i++;
        dnl_call_kernel(&m->kernels[i], call);
        cols -= m->widths.width[i];
        dnl_move_along(call->slot, m->slots, &m->cols, cols ? m->widths.width[i] : 0);
    }
}

static inline void dnl_move_row(const dnl_mover *m, dnl_call *call, int64_t pixels,
                                int64_t channels)
{
    call->rows = m->pixels_in_lanes ? channels : pixels;
    dnl_run_in_pieces(m, call, m->pixels_in_lanes ? pixels : channels);
}

/* One of a row's two dimensions. */
typedef struct dnl_row_dim {
    dnl_dim dim; /* its size is the largest that will be moved */
    dnl_widths widths;
} dnl_row_dim;

static bool dnl_pixels_are_denser(const dnl_dim *pixels, const dnl_dim *channels)
{
    if (pixels->size == 1 || channels->size == 1)
        return pixels->size > 1;
    return dnl_abs(pixels->stride[DNL_SLOT_DST]) < dnl_abs(channels->stride[DNL_SLOT_DST]);
}

static bool dnl_must_transpose(const dnl_dim *rows, const dnl_dim *cols, int size)
{
    return rows->stride[DNL_SLOT_A] == size && dnl_abs(cols->stride[DNL_SLOT_A]) > size;
}

/* What it costs to load or store a vector whose elements are not adjacent. */
static double dnl_strided_cycles(const dnl_backend *backend, int64_t lanes, int size,
                                 int64_t stride)
{
    return (double)(size == 4 && stride <= backend->near_stride ? dnl_min(lanes, 2 + stride * 3 / 8)
                                                                : lanes);
}

/* What a row costs, whose source has elements of `from` bytes, and its destination of `to`. */
DNL_COLD static double dnl_row_cycles(const dnl_backend *backend, const dnl_dim *pixels,
                                      const dnl_dim *channels, int from, int to)
{
    const double call = 40, copy = 3, transposition = 5.5;
    bool on_pixels = dnl_pixels_are_denser(pixels, channels);
    const dnl_dim *cols = on_pixels ? pixels : channels, *rows = on_pixels ? channels : pixels;
    int64_t lanes = dnl_min(cols->size, backend->lanes);
    double vector = dnl_must_transpose(rows, cols, from) && rows->size >= 4 ? transposition
                    : cols->stride[DNL_SLOT_A] <= from
                        ? copy
                        : dnl_strided_cycles(backend, lanes, from, cols->stride[DNL_SLOT_A]);
    if (cols->stride[DNL_SLOT_DST] > to)
        vector += dnl_strided_cycles(backend, lanes, to, cols->stride[DNL_SLOT_DST]);
    return call + (double)(rows->size * dnl_div_up(cols->size, backend->lanes)) * vector;
}

/* What a mapper would take for the space, which this uses up. */
DNL_COLD static double dnl_map_cycles(const dnl_backend *backend, dnl_space *space, dnl_type from,
                                      int to)
{
    const double start = 80, task = 30;
    dnl_mapper m;
    dnl_simplify(space);
    m.outer = *space;
    dnl_plan_mapper(&m, from);
    return start + (double)dnl_points(&m.outer, NULL) *
                       (task + dnl_row_cycles(backend, &m.rows, &m.cols, dnl_type_size(from), to));
}

/* The source is slot A, of the given type, and the program looks at `slots` slots. */
DNL_COLD static void dnl_build_mover(dnl_setup *s, dnl_mover *m, const dnl_row_dim *pixels,
                                     const dnl_row_dim *channels, dnl_map_program program,
                                     int slots)
{
    m->pixels_in_lanes = dnl_pixels_are_denser(&pixels->dim, &channels->dim);
    const dnl_row_dim *cols = m->pixels_in_lanes ? pixels : channels,
                      *rows = m->pixels_in_lanes ? channels : pixels;
    m->slots = slots;
    m->widths = cols->widths;
    m->cols = cols->dim;

    bool transposes = dnl_must_transpose(&rows->dim, &cols->dim, dnl_type_size(program.type));
    dnl_program written = dnl_write_map_program(s, program, transposes);
    dnl_kernel_desc desc;
    dnl_describe_kernel(&desc, transposes ? DNL_METHOD_TRANSPOSE : DNL_METHOD_MAP, &rows->dim,
                        &cols->dim, &written);
    dnl_pad_constant_operands(s, &desc);
    desc.format.a = program.type;
    desc.row_counts = rows->widths.count == 1 && rows->widths.width[0] == desc.rows ? DNL_ROWS_EXACT
                                                                                    : DNL_ROWS_ANY;
    for (int i = 0; i < m->widths.count && desc.rows > 0; i++) {
        desc.cols = m->widths.width[i];
        s->backend->build(s->backend, &desc, &m->kernels[i]);
    }
}

/* A map kernel of one fixed size. */
static void dnl_build_map(dnl_setup *s, dnl_dim rows, dnl_dim cols, const dnl_program *program,
                          dnl_kernel *kernel)
{
    dnl_kernel_desc desc;
    dnl_describe_kernel(&desc, DNL_METHOD_MAP, &rows, &cols, program);
    desc.row_counts = DNL_ROWS_EXACT;
    s->backend->build(s->backend, &desc, kernel);
}

#endif

/* ================================================================================================
 * src/ops/conv/patch.h
 * ============================================================================================= */

/* A patch: the part of src that one box of outputs needs, copied into a worker's scratch with its
 * padding around it. Whatever src's layout and type, the kernels then see one of two layouts,
 *
 *     [row][column][channel]  with channels in the lanes,
 *     [row][channel][column]  (planar) with pixels in the lanes,
 *
 * in which a tap is just an offset. Along an axis whose taps lie far apart, or where a kernel
 * cannot follow the stride, each tap gets a copy of its own instead, as further channels: the axis
 * is folded. */
#ifndef DNL_OPS_CONV_PATCH_H
#define DNL_OPS_CONV_PATCH_H

typedef struct dnl_conv_patch {
    dnl_type type;
    bool planar, folded[DNL_AXES];
    bool trimmed[DNL_AXES]; /* see trim.h */
    bool paired;            /* an element is 32 bits, with a half for each of two planes */
    bool seamless;          /* one row's outputs run on into the next's, and likewise the planes' */
    bool in_place; /* it has src's strides, so src itself serves a box that meets no padding */
    int64_t planes, rows, width, groups; /* of the largest box */
    int64_t channels;                    /* of one fold, with any padding */

    /* Bytes to the next channel and the next element, tap and output along each axis. */
    int64_t channel, element[DNL_AXES], tap[DNL_AXES], output[DNL_AXES];
    int64_t plane, bytes, channels_a_move;
    bool flat_rows;        /* a row is one run of elements, in src as here */
    bool by_planes;        /* a move takes all the rows of one channel, or all the flat rows */
    int zero_point, shift; /* padding is the number in this slot, if it is not 0, plus this */
    dnl_type zero_type;
    dnl_mover movers[2]; /* [the second of a pair] */
} dnl_conv_patch;

static inline int dnl_element_size(const dnl_conv_patch *patch)
{
    return patch->paired ? 4 : dnl_type_size(patch->type);
}

/* The elements along an axis that some outputs need. */
static inline int64_t dnl_patch_extent(const dnl_axis *axis, bool folded, int64_t outputs)
{
    return folded ? outputs : (outputs - 1) * axis->stride + (axis->taps - 1) * axis->dilation + 1;
}

/* Where the windows just touch, whole rows are quicker to copy. */
static bool dnl_is_smaller_folded(const dnl_axis *axis, int64_t outputs)
{
    return axis->taps * outputs < dnl_patch_extent(axis, false, outputs) + (axis->stride == 1);
}

static inline int64_t dnl_folds_along(const dnl_conv_patch *patch, const dnl_conv_problem *p,
                                      int axis)
{
    return patch->folded[axis] ? p->axis[axis].taps : 1;
}

static int64_t dnl_patch_folds(const dnl_conv_patch *patch, const dnl_conv_problem *p)
{
    return dnl_folds_along(patch, p, DNL_Z) * dnl_folds_along(patch, p, DNL_Y) *
           dnl_folds_along(patch, p, DNL_X);
}

/* Fills in the strides from the fields before them. A pixel's channels are padded to a multiple of
 * `pixel_unit` bytes. */
DNL_COLD static void dnl_lay_out_patch(dnl_conv_patch *patch, const dnl_conv_problem *p,
                                       int64_t pixel_unit)
{
    enum { CROWDING_BYTES = 512 };
    int64_t size = dnl_element_size(patch), depth = patch->channels * dnl_patch_folds(patch, p);
    int64_t width = dnl_patch_extent(&p->axis[DNL_X], patch->folded[DNL_X], patch->width);
    int64_t pixel = dnl_round_up(depth * size, pixel_unit);
    patch->channel = patch->planar ? dnl_odd_lines(width * size) : size;
    patch->element[DNL_X] = patch->planar            ? size
                            : pixel % CROWDING_BYTES ? pixel
                                                     : dnl_odd_lines(pixel);
    int64_t row = width * patch->element[DNL_X];
    patch->element[DNL_Y] = patch->planar     ? depth * patch->channel
                            : patch->seamless ? row
                                              : dnl_odd_lines(row);
    patch->element[DNL_Z] = 0;
    for (int i = 0; i < DNL_AXES && patch->in_place; i++)
        patch->element[i] = p->axis[i].in > 1 || i == DNL_X ? p->axis[i].src_stride
                                                            : width * p->axis[DNL_X].src_stride;

    int64_t fold = patch->channels * patch->channel;
    for (int i = DNL_AXES - 1; i >= 0; i--) {
        /* A step that is never taken may be far too long to count in bytes. */
        const dnl_axis *axis = &p->axis[i];
        patch->tap[i] =
            patch->folded[i] ? fold : (axis->taps > 1 ? axis->dilation : 1) * patch->element[i];
        patch->output[i] =
            (patch->folded[i] || axis->out == 1 ? 1 : axis->stride) * patch->element[i];
        fold *= dnl_folds_along(patch, p, i);
    }
    patch->planes = dnl_max(patch->planes, 1);
    int64_t plane = dnl_patch_extent(&p->axis[DNL_Y], patch->folded[DNL_Y], patch->rows) *
                    patch->element[DNL_Y];
    patch->plane = patch->paired ? 0 : plane;
    /* Kernels may read a vector past the end. */
    patch->bytes = (patch->planes - 1) * patch->plane + plane + DNL_CACHE_LINE;
    if (patch->in_place && !dnl_has_padding(p))
        patch->bytes = 0;
}

/* ---- Filling it ------------------------------------------------------------------------------ */

/* Along one axis and for one fold: the patch's elements from `first` to `end` are inside src, and
 * element i is src's `origin + i * step`. */
typedef struct dnl_reach {
    int64_t extent, first, end, origin, step;
} dnl_reach;

static inline dnl_reach dnl_reach_of(const dnl_axis *axis, bool folded, int64_t fold, int64_t in,
                                     int64_t start, int64_t outputs)
{
    dnl_reach r = {dnl_patch_extent(axis, folded, outputs), 0, 0,
                   start * axis->stride + fold * axis->dilation - axis->pad,
                   folded ? axis->stride : 1};
    r.first = r.origin >= 0 ? 0 : dnl_min(dnl_div_up(-r.origin, r.step), r.extent);
    r.end =
        r.origin >= in
            ? 0
            : dnl_min(r.step == 1 ? in - r.origin : dnl_div_up(in - r.origin, r.step), r.extent);
    r.end = dnl_max(r.end, r.first);
    return r;
}

/* What a worker's patch holds, so that its next task need not copy the same again. */
typedef struct dnl_held_patch {
    int64_t box, x; /* the box's number, and its first column; -1 at first */
} dnl_held_patch;

typedef struct dnl_patch_job {
    const dnl_conv_patch *patch;
    const dnl_conv_problem *problem;
    const char *src, *zero_point;
    int64_t in_width;
    int16_t padding;
} dnl_patch_job;

static int32_t dnl_read_integer(const void *at, dnl_type type)
{
    return type == DNL_S32  ? *(const int32_t *)at
           : type == DNL_S8 ? *(const int8_t *)at
                            : *(const uint8_t *)at;
}

/* Padding is stored as src's zero point, so that must be a value of src's type. */
static bool dnl_can_pad_with(int32_t zero_point, dnl_type src)
{
    return src == DNL_S8 ? zero_point >= INT8_MIN && zero_point <= INT8_MAX
                         : zero_point >= 0 && zero_point <= UINT8_MAX;
}

static dnl_patch_job dnl_start_patches(const dnl_conv_patch *patch, const dnl_conv_problem *p,
                                       const dnl_frame *frame, int64_t in_width)
{
    dnl_patch_job job = {patch, p,        frame->call.slot[p->route.a] + p->offset[DNL_SLOT_A],
                         NULL,  in_width, 0};
    job.zero_point = patch->zero_point ? frame->call.slot[patch->zero_point] : NULL;
    if (dnl_is_integer(patch->type))
        job.padding =
            (int16_t)((job.zero_point ? dnl_read_integer(job.zero_point, patch->zero_type) : 0) +
                      patch->shift);
    return job;
}

static inline const char *dnl_image_of_box(const dnl_patch_job *job, const dnl_box *box)
{
    const dnl_conv_problem *p = job->problem;
    return job->src + box->image * p->batch.stride[DNL_SLOT_A] +
           box->group * p->inputs * p->src_channel;
}

static void dnl_fill_padding(const dnl_patch_job *job, char *at, int64_t bytes)
{
    if (job->padding == 0 || job->patch->type != DNL_S16)
        memset(at, job->padding & 0xFF, (size_t)bytes);
    else
        for (int64_t i = 0; i < bytes; i += 2)
            memcpy(at + i, &job->padding, 2);
}

/* Pads the pixels from `first` to `end` in one fold of a row. */
static void dnl_pad_row(const dnl_patch_job *job, char *row, int64_t first, int64_t end)
{
    const dnl_conv_patch *patch = job->patch;
    int64_t pitch = patch->element[DNL_X];
    if (first == end)
        return;
    if (patch->planar)
        for (int64_t i = 0; i < patch->channels; i++)
            dnl_fill_padding(job, row + i * patch->channel + first * pitch, (end - first) * pitch);
    else if (dnl_patch_folds(patch, job->problem) == 1)
        dnl_fill_padding(job, row + first * pitch, (end - first) * pitch);
    else
        for (int64_t i = first; i < end; i++)
            dnl_fill_padding(job, row + i * pitch, patch->channels * patch->channel);
}

/* Finds what one fold of a box's first plane takes from src. If that is nothing, it has no rows. */
static inline void dnl_reach_of_fold(const dnl_patch_job *job, const dnl_box *box, int64_t fold,
                                     dnl_reach reach[DNL_AXES])
{
    const dnl_conv_problem *p = job->problem;
    const int64_t start[] = {box->z, box->y, box->x}, outputs[] = {1, box->rows, box->width};
    for (int i = DNL_X; i >= 0; i--)
        reach[i] = dnl_reach_of(&p->axis[i], job->patch->folded[i],
                                dnl_next_digit(&fold, dnl_folds_along(job->patch, p, i)),
                                i == DNL_X ? job->in_width : p->axis[i].in, start[i], outputs[i]);
    if (reach[DNL_Z].first == reach[DNL_Z].end || reach[DNL_X].first == reach[DNL_X].end)
        reach[DNL_Y].end = reach[DNL_Y].first;
}

static void dnl_pad_fold(const dnl_patch_job *job, const dnl_reach reach[DNL_AXES],
                         bool has_margins, char *to)
{
    const dnl_conv_patch *patch = job->patch;
    dnl_reach y = reach[DNL_Y], x = reach[DNL_X];
    int64_t all_rows =
        dnl_patch_extent(&job->problem->axis[DNL_Y], patch->folded[DNL_Y], patch->rows);
    for (int64_t row = 0; row < (has_margins ? y.extent : all_rows); row++) {
        char *at = to + row * patch->element[DNL_Y];
        if (row < y.extent && (row < y.first || row >= y.end))
            dnl_pad_row(job, at, x.first, x.end);
        if (!has_margins) {
            dnl_pad_row(job, at, 0, x.first);
            dnl_pad_row(job, at, x.end, x.extent);
        }
    }
}

static void dnl_copy_fold(const dnl_patch_job *job, const dnl_box *box,
                          const dnl_reach reach[DNL_AXES], const dnl_mover *mover, char *to)
{
    const dnl_conv_patch *patch = job->patch;
    const dnl_conv_problem *p = job->problem;
    const dnl_axis *axis = p->axis;
    dnl_reach y = reach[DNL_Y], x = reach[DNL_X];
    if (y.first == y.end)
        return;

    const char *from = dnl_image_of_box(job, box) + reach[DNL_Z].origin * axis[DNL_Z].src_stride +
                       (x.origin + x.first * x.step) * axis[DNL_X].src_stride;
    dnl_call call;
    call.slot[DNL_SLOT_B] = (char *)job->zero_point;
    int64_t channels = box->groups * p->inputs, rows = patch->by_planes ? y.end - y.first : 1;
    int64_t pixels = (x.end - x.first) * (patch->flat_rows ? channels : 1);
    for (int64_t channel = 0; channel < channels; channel += patch->channels_a_move) {
        for (int64_t row = y.first; row < y.end; row += rows) {
            call.slot[DNL_SLOT_A] = (char *)from +
                                    (y.origin + row * y.step) * axis[DNL_Y].src_stride +
                                    channel * p->src_channel;
            call.slot[DNL_SLOT_DST] = to + row * patch->element[DNL_Y] +
                                      x.first * patch->element[DNL_X] + channel * patch->channel;
            dnl_move_row(mover, &call, pixels,
                         patch->by_planes || patch->flat_rows
                             ? rows
                             : dnl_min(patch->channels_a_move, channels - channel));
        }
    }
}

/* Makes `to` hold the box with the given number. Returns false if it did already. */
static bool dnl_fill_patch(const dnl_patch_job *job, const dnl_box *box, int64_t number,
                           dnl_held_patch *held, char *to)
{
    const dnl_conv_patch *patch = job->patch;
    if (held->box == number)
        return false;
    /* Channels of padding are written only here, and so are a planar patch's many small margins. */
    bool clears = held->box < 0 &&
                  (patch->planar || (patch->type != DNL_F32 &&
                                     patch->channels > patch->groups * job->problem->inputs));
    if (clears)
        dnl_fill_padding(job, to, patch->bytes);
    bool has_margins = clears || held->x == box->x; /* the columns of padding are in place */
    held->box = number;
    held->x = box->planes == patch->planes ? box->x : -1;

    const dnl_conv_problem *p = job->problem;
    dnl_box one = *box;
    for (int64_t plane = 0; plane < box->planes && p->inputs > 0; plane++, to += patch->plane) {
        for (int64_t i = 0, folds = dnl_patch_folds(patch, p); i < folds; i++) {
            /* The second of a pair only adds its halves: the first has left zeros in them all. */
            bool second = patch->paired && plane;
            char *fold = to + i * patch->channels * patch->channel;
            dnl_reach reach[DNL_AXES];
            dnl_reach_of_fold(job, &one, i, reach);
            if (!second)
                dnl_pad_fold(job, reach, has_margins, fold);
            dnl_copy_fold(job, &one, reach, &patch->movers[second], fold);
        }
        ++*(dnl_plane_dim(p) == &p->batch ? &one.image : &one.z);
    }
    return true;
}

/* ---- Building it ----------------------------------------------------------------------------- */

typedef struct dnl_patch_conversion {
    dnl_type from, to;
    dnl_type zero_point; /* integers that become floats lose theirs, which is in slot B */
    int half;            /* of a pair, from 1, or 0 */
} dnl_patch_conversion;

DNL_COLD static void dnl_convert_for_patch(dnl_program *p, dnl_value x, const void *context)
{
    const dnl_patch_conversion *c = (const dnl_patch_conversion *)context;
    dnl_place element = dnl_place_of(DNL_SLOT_DST, c->half ? DNL_S32 : c->to);
    if (c->zero_point)
        x = dnl_lane_binary(p, DNL_LANE_ISUB, x,
                            dnl_lane_load(p, dnl_place_of(DNL_SLOT_B, c->zero_point)));
    x = dnl_lane_repack(p, c->from, c->to, x);
    dnl_lane_store(p, element,
                   c->half == 2 ? dnl_lane_join(p, dnl_lane_load(p, element), x, c->to, 1) : x);
}

/* Movers from a tensor of the given type into elements like the patch's. */
static void dnl_build_patch_movers(dnl_setup *s, const dnl_conv_patch *patch, dnl_type type,
                                   const dnl_row_dim *pixels, const dnl_row_dim *channels,
                                   dnl_mover movers[2])
{
    for (int i = 0; i <= patch->paired; i++) {
        dnl_patch_conversion conversion = {type, patch->type,
                                           patch->type == DNL_F32 ? patch->zero_type : DNL_NO_TYPE,
                                           patch->paired + i};
        dnl_map_program program = {type, dnl_convert_for_patch, &conversion};
        dnl_build_mover(s, &movers[i], pixels, channels, program, DNL_SLOT_FREE);
    }
}

/* Returns true if it has made the row one run, of pixels that have a single channel. That keeps the
 * lanes full. */
DNL_COLD static bool dnl_patch_row_dims(const dnl_backend *backend, const dnl_conv_patch *patch,
                                        const dnl_conv_problem *p, dnl_dim *pixels,
                                        dnl_dim *channels)
{
    const dnl_axis *x = &p->axis[DNL_X];
    int64_t extent =
        dnl_min(dnl_patch_extent(x, patch->folded[DNL_X], patch->width), dnl_max(x->in, 1));
    *pixels = dnl_copy_dim(extent,
                           extent == 1 ? 0 : x->src_stride * (patch->folded[DNL_X] ? x->stride : 1),
                           patch->element[DNL_X]);
    *channels = dnl_copy_dim(patch->groups * p->inputs, p->src_channel, patch->channel);
    if (channels->size % backend->lanes == 0 || patch->groups < p->groups || p->dynamic_width ||
        dnl_abs(p->src_channel) > dnl_type_size(p->src_type) || !dnl_continues(pixels, channels))
        return false;
    channels->size *= pixels->size;
    *pixels = *channels;
    channels->size = 1;
    return true;
}

/* With pixels in the lanes, a move's other dimension may be the rows, if they far outnumber the
 * channels and no transposition is lost. Returns true if it has made it so. */
DNL_COLD static bool dnl_move_by_planes(const dnl_conv_patch *patch, const dnl_conv_problem *p,
                                        const dnl_dim *pixels, dnl_dim *channels)
{
    const dnl_axis *y = &p->axis[DNL_Y];
    int64_t count = dnl_min(dnl_patch_extent(y, patch->folded[DNL_Y], patch->rows), y->in);
    if (count < 2 ||
        (channels->size > 1 &&
         (2 * channels->size >= count ||
          dnl_must_transpose(channels, pixels, dnl_type_size(p->src_type)))) ||
        !dnl_pixels_are_denser(pixels, channels))
        return false;
    dnl_dim rows = dnl_copy_dim(count, y->src_stride * (patch->folded[DNL_Y] ? y->stride : 1),
                                patch->element[DNL_Y]);
    *channels = rows;
    return true;
}

/* What filling one plane of a patch costs. */
DNL_COLD static double dnl_patch_cycles(const dnl_backend *backend, const dnl_conv_patch *patch,
                                        const dnl_conv_problem *p)
{
    dnl_dim pixels, channels;
    dnl_patch_row_dims(backend, patch, p, &pixels, &channels);
    int64_t moves = channels.size;
    if (!dnl_move_by_planes(patch, p, &pixels, &channels))
        moves = dnl_patch_extent(&p->axis[DNL_Y], patch->folded[DNL_Y], patch->rows);
    return (double)(moves * dnl_patch_folds(patch, p)) * dnl_row_cycles(backend, &pixels, &channels,
                                                                        dnl_type_size(p->src_type),
                                                                        dnl_element_size(patch));
}

/* `whole_boxes` says that even the last box of a row is filled to the full width. */
DNL_COLD static void dnl_build_patch(dnl_setup *s, dnl_conv_patch *patch, const dnl_conv_problem *p,
                                     bool whole_boxes)
{
    enum { MOST_LOOKED_AT = 4096 }; /* boxes along a row, so that creation stays quick */
    const dnl_axis *x = &p->axis[DNL_X];
    dnl_row_dim pixels, channels;
    patch->flat_rows = dnl_patch_row_dims(s->backend, patch, p, &pixels.dim, &channels.dim);
    int64_t box = channels.dim.size, run = patch->flat_rows ? patch->groups * p->inputs : 1;
    channels.dim.size = dnl_channels_a_move(box, p->src_channel, x->src_stride);
    patch->channels_a_move = channels.dim.size * run;
    channels.widths = dnl_block_widths(box, channels.dim.size, false);
    dnl_expect_width(&channels.widths,
                     p->groups * p->inputs % dnl_max(box, 1) % dnl_max(channels.dim.size, 1));
    patch->by_planes = dnl_move_by_planes(patch, p, &pixels.dim, &channels.dim);
    if (patch->by_planes) {
        patch->channels_a_move = run;
        DNL_CLEAR(channels.widths);
    }
    DNL_CLEAR(pixels.widths);
    bool unforeseen = p->dynamic_width ||
                      x->out / patch->width * dnl_folds_along(patch, p, DNL_X) > MOST_LOOKED_AT;
    for (int64_t start = 0; start < (unforeseen ? 1 : x->out) && !pixels.widths.any;
         start += patch->width) {
        int64_t outputs = whole_boxes ? patch->width : dnl_min(patch->width, x->out - start);
        for (int64_t fold = 0; fold < (unforeseen ? 1 : dnl_folds_along(patch, p, DNL_X)); fold++) {
            dnl_reach reach = dnl_reach_of(x, patch->folded[DNL_X], fold, x->in, start, outputs);
            dnl_expect_width(&pixels.widths, (reach.end - reach.first) * run);
        }
    }
    if (unforeseen)
        dnl_expect_any_width(&pixels.widths, pixels.dim.size);

    dnl_build_patch_movers(s, patch, p->src_type, &pixels, &channels, patch->movers);
}

#endif

/* ================================================================================================
 * src/ops/conv/unroll.h
 * ============================================================================================= */

/* A convolution as one plain product, of the weights and a matrix that has a copy of src for each
 * tap:
 *
 *     matrix[input][tap][image][pixel] = src[image][input][pixel + tap]
 *
 * The product can then read live weights, or write their gradient, just where they are. That pays
 * for few pixels, and only then is the matrix small enough. With one tap and no padding, src is the
 * matrix already. */
#ifndef DNL_OPS_CONV_UNROLL_H
#define DNL_OPS_CONV_UNROLL_H

/* Strides, in bytes. */
typedef struct dnl_unrolled {
    int64_t image, pixel[DNL_AXES], input, tap[DNL_AXES];
} dnl_unrolled;

typedef struct dnl_unroller {
    dnl_conv_problem problem; /* each input is a group, so that a box can have some of them */
    dnl_conv_patch patch;     /* of one plane and one tap */
    dnl_unrolled matrix;
    int slot, workers;
    double cycles;
} dnl_unroller;

typedef struct dnl_unroll_job {
    const dnl_unroller *u;
    dnl_patch_job patches;
    char *matrix;
} dnl_unroll_job;

static void dnl_unroll_task(void *context, int64_t task, int worker)
{
    const dnl_unroll_job *job = (const dnl_unroll_job *)context;
    const dnl_conv_patch *patch = &job->u->patch;
    const dnl_conv_problem *p = &job->u->problem;
    const dnl_unrolled *matrix = &job->u->matrix;
    dnl_box box = {0, 0, 0, 0, task * patch->groups, 1, patch->rows, patch->width, 0};
    box.groups = dnl_min(patch->groups, p->groups - box.group);
    char *first = job->matrix + box.group * matrix->input;
    memset(first, 0, (size_t)(box.groups * matrix->input));
    (void)worker;

    for (box.image = 0; box.image < p->batch.size; box.image++) {
        for (box.z = 0; box.z < p->axis[DNL_Z].out; box.z++) {
            char *to = first + box.image * matrix->image + box.z * matrix->pixel[DNL_Z];
            for (int64_t tap = 0; tap < dnl_conv_taps(p); tap++, to += matrix->tap[DNL_X]) {
                dnl_reach reach[DNL_AXES];
                dnl_reach_of_fold(&job->patches, &box, tap, reach);
                dnl_copy_fold(&job->patches, &box, reach, patch->movers, to);
            }
        }
    }
}

static void dnl_run_unroller(const void *plan, const dnl_frame *frame)
{
    const dnl_unroller *u = (const dnl_unroller *)plan;
    dnl_unroll_job job = {
        u, dnl_start_patches(&u->patch, &u->problem, frame, u->problem.axis[DNL_X].in),
        frame->call.slot[u->slot]};
    dnl_spread(frame, u->workers, dnl_div_up(u->problem.groups, u->patch.groups), dnl_unroll_task,
               &job);
}

static dnl_unrolled dnl_src_as_matrix(const dnl_conv_problem *p)
{
    dnl_unrolled matrix = {p->batch.stride[DNL_SLOT_A], {0}, p->src_channel, {0}};
    for (int i = 0; i < DNL_AXES; i++)
        matrix.pixel[i] = p->axis[i].src_stride;
    return matrix;
}

/* Returns false if the problem does not suit, or its matrix would have more than `most_bytes`. */
DNL_COLD static bool dnl_plan_unroller(const dnl_setup *s, const dnl_conv_problem *p,
                                       int64_t most_bytes, dnl_unroller *u)
{
    const dnl_axis *axis = p->axis;
    int64_t size = dnl_type_size(p->src_type), taps = dnl_conv_taps(p);
    int64_t planes = p->batch.size * axis[DNL_Z].out,
            line = size * planes * axis[DNL_Y].out * axis[DNL_X].out;
    double bytes = (double)line * (double)taps * (double)p->inputs;
    if (p->groups > 1 || p->batch.dynamic || dnl_is_integer(p->src_type) || bytes == 0 ||
        bytes > (double)most_bytes)
        return false;

    DNL_CLEAR(*u);
    dnl_unrolled *matrix = &u->matrix;
    matrix->image = size;
    matrix->input = line % DNL_CACHE_LINE ? line : dnl_odd_lines(line);
    for (int i = DNL_X; i >= 0; i--) {
        matrix->pixel[i] = matrix->image;
        matrix->image *= axis[i].out;
        matrix->tap[i] = matrix->input;
        matrix->input *= axis[i].taps;
    }

    u->problem = *p;
    u->problem.groups = p->inputs;
    u->problem.inputs = 1;
    dnl_conv_patch *patch = &u->patch;
    patch->type = p->src_type;
    patch->folded[DNL_Z] = patch->folded[DNL_Y] = patch->folded[DNL_X] = true;
    patch->rows = axis[DNL_Y].out;
    patch->width = axis[DNL_X].out;
    /* Whole vectors of inputs move fastest, unless each input is a long plane. */
    int64_t l2 = s->backend->cpu->l2_bytes;
    bool long_planes = p->src_channel != size && 16 * matrix->input > l2 / 2;
    patch->groups = dnl_even_block(p->inputs, l2 / 8 / matrix->input, long_planes ? 1 : 16);
    patch->channel = matrix->input;
    memcpy(patch->element, matrix->pixel, sizeof patch->element);
    u->cycles = (double)planes * (double)p->inputs / (double)patch->groups *
                dnl_patch_cycles(s->backend, patch, &u->problem);
    if (bytes > (double)l2 / 2)
        u->cycles += dnl_stream_cycles(s->backend->cpu, bytes);
    return true;
}

/* What the other methods spend on moving live weights, or their gradient, to or from an order of
 * their own. */
static double dnl_reordering_cycles(const dnl_cpu *cpu, const dnl_conv_problem *p)
{
    const double in_cache = 0.6, from_memory = 2; /* for each weight */
    double weights = (double)(p->inputs * p->outputs) * (double)dnl_conv_taps(p);
    return weights * (4 * weights < (double)cpu->l2_bytes / 2 ? in_cache : from_memory);
}

/* Adds the stage, and returns the matrix's slot. */
DNL_COLD static int dnl_add_unroller(dnl_setup *s, const dnl_unroller *plan)
{
    int slot = dnl_add_intermediate(s, plan->problem.groups * plan->matrix.input, false);
    s->operands[slot].tensor.type = plan->patch.type;
    dnl_unroller *u = (dnl_unroller *)dnl_keep(s, sizeof *u);
    if (u) {
        *u = *plan;
        u->slot = slot;
        u->workers = dnl_workers_for(u->cycles, s->workers);
        dnl_build_patch(s, &u->patch, &u->problem, false);
        dnl_add_stage(s, dnl_run_unroller, u, DNL_NO_SLOT, 0);
    }
    return slot;
}

#endif

/* ================================================================================================
 * src/ops/conv/ahead.h
 * ============================================================================================= */

/* An image too large for L2 comes from memory, and copying its rows would leave the multipliers
 * idle. So while a box is multiplied, its kernels prefetch the rows of dst that it will write, and
 * the rows of src that the next box will read. */
#ifndef DNL_OPS_CONV_AHEAD_H
#define DNL_OPS_CONV_AHEAD_H

enum { DNL_MOST_REGIONS = 12 };

/* Some rows of an image. */
typedef struct dnl_image_rows {
    dnl_region first; /* it has no rows if the elements are scattered */
    int64_t count, stride;
} dnl_image_rows;

/* Lists one of `parts` equal shares of dst's rows and then src's, and ends the list. */
static void dnl_list_rows_ahead(const dnl_image_rows images[2], int64_t part, int64_t parts,
                                dnl_region *list, int room)
{
    enum { PIECES = 4 }; /* of each row, so that the shares are nearly equal */
    int64_t total = PIECES * (images[0].count + images[1].count);
    int64_t piece = total * part / parts, end = total * (part + 1) / parts;
    while (piece < end && room > 1) {
        int64_t row = piece / PIECES, first = piece % PIECES,
                last = dnl_min(PIECES, first + end - piece);
        const dnl_image_rows *image = &images[row >= images[0].count];
        dnl_region region = image->first;
        region.start += (row - (image == images ? 0 : images[0].count)) * image->stride;
        *list = dnl_parts_of_region(region, first, last, PIECES);
        room -= list->rows > 0;
        list += list->rows > 0;
        piece += last - first;
    }
    list->rows = 0;
}

#endif

/* ================================================================================================
 * src/ops/conv/forward.h
 * ============================================================================================= */

/* What every forward method shares: it cuts dst into boxes and blocks of channels, fills a patch
 * for each box, and has the method make the sums. A method that cannot run the epilogue in its own
 * kernel leaves a row of sums in scratch, for a mover to finish.
 *
 * Constant weights are prepared once. Live ones are prepared into scratch at the start of
 * each run. */
#ifndef DNL_OPS_CONV_FORWARD_H
#define DNL_OPS_CONV_FORWARD_H

enum { DNL_TASKS_A_WORKER = 4 }; /* so that a slow core's share can go to the others */

typedef struct dnl_convolver dnl_convolver;

/* One task. */
typedef struct dnl_conv_block {
    dnl_box box;
    int64_t output, outputs; /* the channels within each group */
    bool new_patch;
    int64_t first_staged, end_staged; /* the box's rows that the patch serves */
    const char *patch, *weights;
    const char *image;         /* src, at the box's image and first channel */
    char *scratch;             /* the method's own */
    dnl_image_rows ahead[2];   /* of dst and of src */
    char *slot[DNL_MAX_SLOTS]; /* at the block's first element of dst */
} dnl_conv_block;

/* The first member of each method's plan. */
struct dnl_convolver {
    dnl_conv_problem problem;
    const char *name;
    double cycles;
    dnl_tile tile;
    dnl_conv_patch patch;
    int64_t outputs;       /* in a block */
    bool whole_boxes;      /* the method works on full boxes even at dst's edges */
    bool reads_inner_rows; /* it needs no patch for rows that meet no padding */
    int workers;
    bool far_images; /* src and dst do not stay in L2 */

    void (*compute)(const dnl_convolver *self, dnl_conv_block *block);
    int64_t scratch_bytes; /* for that */
    /* Preparing the weights is `parts` tasks, and then perhaps one more after those. */
    void (*prepare)(const dnl_convolver *self, const char *weights, char *prepared, int64_t part);
    void (*conclude)(const dnl_convolver *self, char *prepared);
    int64_t parts, prepared_bytes;
    char *prepared; /* null if the weights are live */

    int sums_slot;       /* if not 0, the epilogue finds the weights' sums here, */
    int64_t sums_offset; /* and they are at this offset in the prepared weights */
    dnl_mover finisher;
    bool rows_run_on; /* in the sums as in dst, so the finisher takes a plane's as one */
    int64_t finished_channels, sums_channel; /* how many it takes at a time, and their stride */
};

typedef struct dnl_conv_job {
    const dnl_convolver *c;
    const dnl_frame *frame;
    dnl_conv_sizes sizes;
    dnl_patch_job patches;
    const char *weights;
    char *prepared, *scratch;
    int64_t planes, plane_blocks, output_blocks, row_blocks, col_blocks, group_blocks, tasks;
} dnl_conv_job;

static inline int64_t dnl_conv_worker_bytes(const dnl_convolver *c)
{
    return DNL_CACHE_LINE + dnl_round_up(c->patch.bytes, DNL_CACHE_LINE) +
           dnl_round_up(c->scratch_bytes, DNL_CACHE_LINE);
}

/* Points a call's epilogue at an element of the block. */
static inline void dnl_aim_at_output(const dnl_convolver *c, const dnl_conv_block *block,
                                     int64_t row, int64_t channel, dnl_call *call)
{
    const dnl_conv_problem *p = &c->problem;
    for (int slot = DNL_SLOT_DST; slot < p->route.slots; slot++) {
        int64_t offset = row * p->pixel[DNL_Y].stride[slot] + channel * p->channel.stride[slot];
        call->slot[slot] = offset ? block->slot[slot] + offset : block->slot[slot];
    }
}

/* Finishes `count` rows from `first`, whose sums are `pitch` bytes apart. */
static inline void dnl_finish_rows(const dnl_convolver *c, const dnl_conv_block *block,
                                   int64_t first, int64_t count, char *sums, int64_t pitch)
{
    int64_t together = c->rows_run_on ? count : 1;
    dnl_call call;
    for (int64_t channel = 0, channels = block->box.groups * block->outputs; channel < channels;
         channel += c->finished_channels) {
        for (int64_t row = 0; row < count; row += together) {
            dnl_aim_at_output(c, block, first + row, channel, &call);
            call.slot[DNL_SLOT_A] = sums + row * pitch + channel * c->sums_channel;
            dnl_move_row(&c->finisher, &call, together * block->box.width,
                         dnl_min(c->finished_channels, channels - channel));
        }
    }
}

/* Moves the block's patch, and its part of dst, on to the next plane. */
static inline void dnl_next_plane(const dnl_convolver *c, dnl_conv_block *block)
{
    block->patch += c->patch.plane;
    for (int slot = DNL_SLOT_DST; slot < c->problem.route.slots; slot++)
        if (dnl_plane_dim(&c->problem)->stride[slot])
            block->slot[slot] += dnl_plane_dim(&c->problem)->stride[slot];
}

/* For a method that makes one call for each row and group. It writes a row as soon as it is made,
 * so that is prefetched a row earlier. */
static inline void dnl_look_ahead_from_row(const dnl_conv_block *block, int64_t row, int64_t group,
                                           dnl_region *list)
{
    const dnl_box *box = &block->box;
    dnl_image_rows src[2] = {block->ahead[1], block->ahead[1]};
    src[1].count = 0;
    if (row + 1 < block->ahead[0].count) {
        *list = dnl_parts_of_region(block->ahead[0].first, group, group + 1, box->groups);
        list->start += (row + 1) * block->ahead[0].stride;
        list += list->rows > 0;
    }
    list->rows = 0;
    if (src[0].count > 0)
        dnl_list_rows_ahead(src, row * box->groups + group, box->rows * box->groups, list,
                            DNL_MOST_REGIONS - 2);
}

static void dnl_count_conv_tasks(dnl_conv_job *job)
{
    const dnl_convolver *c = job->c;
    const dnl_conv_problem *p = &c->problem;
    job->output_blocks = dnl_div_up(p->outputs, c->outputs);
    job->row_blocks = dnl_div_up(p->axis[DNL_Y].out, c->patch.rows);
    job->group_blocks = dnl_div_up(p->groups, c->patch.groups);
    job->col_blocks = dnl_div_up(job->sizes.out_width, c->patch.width);
    bool flat = dnl_plane_dim(p) == &p->batch;
    job->planes = flat ? job->sizes.batch : p->axis[DNL_Z].out;
    job->plane_blocks = dnl_div_up(job->planes, c->patch.planes);
    job->tasks = job->output_blocks * job->row_blocks * job->group_blocks * job->col_blocks *
                 job->plane_blocks * (flat ? 1 : job->sizes.batch);
}

static dnl_box dnl_locate_box(const dnl_conv_job *job, int64_t number)
{
    const dnl_conv_patch *patch = &job->c->patch;
    const dnl_conv_problem *p = &job->c->problem;
    dnl_box box;
    box.group = dnl_next_digit(&number, job->group_blocks) * patch->groups;
    box.x = dnl_next_digit(&number, job->col_blocks) * patch->width;
    box.y = dnl_next_digit(&number, job->row_blocks) * patch->rows;
    int64_t plane = dnl_next_digit(&number, job->plane_blocks) * patch->planes;
    bool flat = dnl_plane_dim(p) == &p->batch;
    box.z = flat ? 0 : plane;
    box.image = flat ? plane : number;
    box.planes = dnl_min(patch->planes, job->planes - plane);
    box.rows = dnl_min(patch->rows, p->axis[DNL_Y].out - box.y);
    box.width = dnl_min(patch->width, job->sizes.out_width - box.x);
    box.groups = dnl_min(patch->groups, p->groups - box.group);
    return box;
}

/* The rows that the given box's patch will copy first, if it has folds. */
static dnl_image_rows dnl_source_rows(const dnl_conv_job *job, int64_t number)
{
    const dnl_conv_problem *p = &job->c->problem;
    const dnl_conv_patch *patch = &job->c->patch;
    dnl_box box = dnl_locate_box(job, number);
    dnl_reach reach[DNL_AXES];
    int64_t offset = 0;
    for (int i = 0; i < DNL_AXES; i++) {
        const dnl_axis *axis = &p->axis[i];
        reach[i] = i == DNL_Z   ? dnl_reach_of(axis, true, axis->taps - 1, axis->in, box.z, 1)
                   : i == DNL_Y ? dnl_reach_of(axis, patch->folded[i], 0, axis->in, box.y, box.rows)
                                : dnl_reach_of(axis, patch->folded[i], 0, job->sizes.in_width,
                                               box.x, box.width);
        offset += reach[i].first < reach[i].end
                      ? (reach[i].origin + reach[i].first * reach[i].step) * axis->src_stride
                      : 0;
    }
    dnl_view view = dnl_view_of(p->src_type, p->axis[DNL_X].src_stride, p->src_channel);
    dnl_image_rows rows = {
        dnl_region_in(&view, dnl_image_of_box(&job->patches, &box) + offset,
                      (reach[DNL_X].end - reach[DNL_X].first) * reach[DNL_X].step,
                      box.groups * p->inputs),
        reach[DNL_Y].end - reach[DNL_Y].first, 0};
    rows.stride = rows.count > 1 ? p->axis[DNL_Y].src_stride * reach[DNL_Y].step : 0;
    return rows;
}

static void dnl_look_ahead(const dnl_conv_job *job, int64_t box, dnl_conv_block *block)
{
    const dnl_conv_problem *p = &job->c->problem;
    block->ahead[0].count = block->ahead[1].count = 0;
    if (!job->c->far_images)
        return;
    dnl_view view = dnl_view_of(p->dst_type, p->pixel[DNL_X].stride[DNL_SLOT_DST],
                                p->channel.stride[DNL_SLOT_DST]);
    dnl_image_rows dst = {dnl_region_in(&view, block->slot[DNL_SLOT_DST], block->box.width,
                                        block->box.groups * block->outputs),
                          block->box.rows, p->pixel[DNL_Y].stride[DNL_SLOT_DST]};
    block->ahead[0] = dst;
    if (block->output + block->outputs == p->outputs && (box + 1) * job->output_blocks < job->tasks)
        block->ahead[1] = dnl_source_rows(job, box + 1);
}

/* The outputs that a box's patch must serve. */
static dnl_box dnl_staged_part(const dnl_convolver *c, dnl_box box)
{
    const dnl_axis *z = &c->problem.axis[DNL_Z], *y = z + DNL_Y, *x = z + DNL_X;
    if (c->whole_boxes) {
        box.rows = c->patch.rows;
        box.width = c->patch.width;
    } else if (c->reads_inner_rows && !dnl_meets_padding(z, z->in, box.z, 1) &&
               (box.width == x->out || !dnl_meets_padding(x, x->in, box.x, box.width))) {
        int64_t room = y->in + y->pad - dnl_patch_extent(y, false, 1), end = box.y + box.rows;
        int64_t first_inner = dnl_div_up(dnl_max(y->pad, 0), y->stride),
                end_inner = room < 0 ? 0 : room / y->stride + 1;
        if (box.y >= first_inner)
            box.y = dnl_max(box.y, dnl_min(end_inner, end));
        else if (end <= end_inner)
            end = dnl_min(end, first_inner);
        box.rows = end - box.y;
    }
    return box;
}

/* From an image to the input of the first tap of a box's first output. */
static inline int64_t dnl_corner_offset(const dnl_conv_problem *p, const dnl_box *box)
{
    const int64_t start[] = {box->z, box->y, box->x};
    int64_t offset = 0;
    for (int i = 0; i < DNL_AXES; i++)
        offset += (start[i] * p->axis[i].stride - p->axis[i].pad) * p->axis[i].src_stride;
    return offset;
}

static void dnl_conv_task(void *context, int64_t task, int worker)
{
    const dnl_conv_job *job = (const dnl_conv_job *)context;
    const dnl_convolver *c = job->c;
    const dnl_conv_problem *p = &c->problem;
    dnl_conv_block block;
    block.output = dnl_next_digit(&task, job->output_blocks) * c->outputs;
    block.outputs = dnl_min(c->outputs, p->outputs - block.output);
    block.box = dnl_locate_box(job, task);

    char *scratch = job->scratch + worker * dnl_conv_worker_bytes(c),
         *patch = scratch + DNL_CACHE_LINE;
    dnl_box staged = dnl_staged_part(c, block.box);
    block.first_staged = staged.y - block.box.y;
    block.end_staged = block.first_staged + staged.rows;
    block.patch = patch;
    block.image = dnl_image_of_box(&job->patches, &staged);
    if (c->patch.in_place &&
        !dnl_meets_padding(&p->axis[DNL_X], job->sizes.in_width, staged.x, staged.width))
        block.patch = block.image + dnl_corner_offset(p, &staged);
    else
        block.new_patch =
            staged.rows > 0 &&
            dnl_fill_patch(&job->patches, &staged, task, (dnl_held_patch *)(void *)scratch, patch);
    block.weights = job->prepared;
    block.scratch = patch + dnl_round_up(c->patch.bytes, DNL_CACHE_LINE);

    dnl_route_slots(block.slot, &p->route, job->frame);
    if (c->sums_slot)
        block.slot[c->sums_slot] = job->prepared + c->sums_offset;
    for (int slot = DNL_SLOT_DST; slot < p->route.slots; slot++) {
        int64_t offset = dnl_box_offset(p, &block.box, block.output, slot);
        if (offset)
            block.slot[slot] += offset;
    }
    dnl_look_ahead(job, task, &block);
    c->compute(c, &block);
}

static void dnl_prepare_task(void *context, int64_t part, int worker)
{
    const dnl_conv_job *job = (const dnl_conv_job *)context;
    (void)worker;
    job->c->prepare(job->c, job->weights + job->c->problem.offset[DNL_SLOT_B], job->prepared, part);
}

static void dnl_prepare_weights(dnl_conv_job *job, int workers)
{
    dnl_spread(job->frame, workers, job->c->parts, dnl_prepare_task, job);
    if (job->c->conclude)
        job->c->conclude(job->c, job->prepared);
}

static void dnl_prepare_constant_weights(const void *plan, const dnl_frame *frame)
{
    dnl_conv_job job;
    job.c = (const dnl_convolver *)plan;
    job.frame = frame;
    job.weights = frame->call.slot[DNL_SLOT_NEW];
    job.prepared = job.c->prepared;
    dnl_prepare_weights(&job, 1);
}

/* Fills in all but the weights. Returns false if there is nothing to do. */
static inline bool dnl_start_conv_job(dnl_conv_job *job, const dnl_convolver *c,
                                      const dnl_frame *frame)
{
    job->c = c;
    job->frame = frame;
    bool has_work = dnl_size_conv(&c->problem, frame, &job->sizes);
    dnl_count_conv_tasks(job);
    job->patches = dnl_start_patches(&c->patch, &c->problem, frame, job->sizes.in_width);
    job->scratch = frame->scratch;
    return has_work;
}

/* Runs tasks that fill patches. Scratch holds nothing from an earlier run. */
static inline void dnl_spread_boxes(dnl_conv_job *job, int workers, int64_t tasks, dnl_task *task)
{
    for (int worker = 0; worker < workers; worker++)
        memset(job->scratch + worker * dnl_conv_worker_bytes(job->c), 0xFF, sizeof(dnl_held_patch));
    dnl_spread(job->frame, workers, tasks, task, job);
}

static void dnl_run_convolver(const void *plan, const dnl_frame *frame)
{
    const dnl_convolver *c = (const dnl_convolver *)plan;
    const dnl_conv_problem *p = &c->problem;
    dnl_conv_job job;
    if (!dnl_start_conv_job(&job, c, frame))
        return;
    job.prepared =
        c->prepared ? c->prepared : frame->scratch + c->workers * dnl_conv_worker_bytes(c);

    double share = (double)(job.sizes.batch * job.sizes.out_width) /
                   (double)(p->batch.size * p->axis[DNL_X].out);
    int workers = dnl_workers_for(c->cycles * share, c->workers);
    job.weights = frame->call.slot[p->route.b];
    if (!c->prepared)
        dnl_prepare_weights(&job, dnl_workers_for((double)c->prepared_bytes / 4, workers));

    dnl_spread_boxes(&job, workers, job.tasks, dnl_conv_task);
}

static dnl_status dnl_admit_zero_point(const dnl_op *op, const dnl_args *args,
                                       const dnl_frame *frame)
{
    const dnl_stage *stage = op->stages;
    while (stage->run != dnl_run_convolver)
        stage = stage->next;
    const dnl_convolver *c = (const dnl_convolver *)stage->plan;
    int32_t zero_point =
        dnl_read_integer(frame->call.slot[c->patch.zero_point], c->patch.zero_type);
    (void)args;
    return dnl_can_pad_with(zero_point, c->problem.src_type) ? DNL_OK : DNL_INVALID;
}

#endif

/* ================================================================================================
 * src/ops/conv/forward_plan.h
 * ============================================================================================= */

/* What the methods share when they are created: the size of a box, its costs, and the stages. */
#ifndef DNL_OPS_CONV_FORWARD_PLAN_H
#define DNL_OPS_CONV_FORWARD_PLAN_H

/* ---- Planning -------------------------------------------------------------------------------- */

static const double dnl_cycles_a_box = 150; /* to find it and its operands */

/* The boxes of a patch's size that would cover dst, if each had one plane. */
static double dnl_box_count(const dnl_conv_patch *patch, const dnl_conv_problem *p)
{
    return (double)p->batch.size * (double)p->axis[DNL_Z].out * (double)p->axis[DNL_Y].out /
           (double)patch->rows * (double)p->axis[DNL_X].out / (double)patch->width *
           (double)p->groups / (double)patch->groups;
}

/* The rows that a box can have in so many bytes. The patch is laid out for one. */
static int64_t dnl_rows_within(const dnl_conv_patch *patch, const dnl_axis *y, int64_t bytes)
{
    enum { MOST_ROWS = 32 };
    int64_t more = dnl_max(bytes - patch->bytes, 0) / dnl_max(patch->output[DNL_Y], 1);
    return dnl_even_block(y->out, dnl_min(MOST_ROWS, 1 + more), 1);
}

/* Chooses the folds, and a box whose patch stays in L2 beside the weights. The patch has its type,
 * layout, groups and channels. Neither the folds nor the width depend on the workers. */
DNL_COLD static void dnl_size_patch(const dnl_cpu *cpu, const dnl_conv_problem *p, int64_t widest,
                                    int64_t unit, dnl_conv_patch *patch)
{
    enum { USUAL_ROWS = 8 };
    const dnl_axis *y = &p->axis[DNL_Y], *x = &p->axis[DNL_X];
    int64_t budget = cpu->l2_bytes / 4;
    for (patch->rows = 1;; widest /= 2) {
        patch->width = dnl_even_block(x->out, widest, unit);
        patch->folded[DNL_Z] = true;
        patch->folded[DNL_Y] = dnl_is_smaller_folded(y, dnl_min(y->out, USUAL_ROWS));
        patch->folded[DNL_X] =
            dnl_is_smaller_folded(x, patch->width) || (patch->planar && x->stride > 1);
        dnl_lay_out_patch(patch, p, 1);
        if (patch->bytes <= budget / 2 || widest <= dnl_max(unit, 32))
            break;
    }
    int64_t rows = dnl_rows_within(patch, y, budget);
    /* With fewer rows than usual, folding may be smaller after all. */
    if (!patch->folded[DNL_Y] && y->dilation > 1 && dnl_is_smaller_folded(y, rows)) {
        patch->folded[DNL_Y] = true;
        dnl_lay_out_patch(patch, p, 1);
        rows = dnl_rows_within(patch, y, budget);
    }
    patch->rows = rows;
    dnl_lay_out_patch(patch, p, 1);
}

/* The most planes that a box can have. */
static int64_t dnl_most_planes(const dnl_conv_problem *p)
{
    return dnl_plane_dim(p)->dynamic ? 1 : dnl_plane_dim(p)->size;
}

/* The rows in the last box, through all its planes, if it has fewer than the others. */
DNL_COLD static int64_t dnl_rows_in_last_box(const dnl_conv_patch *patch, const dnl_conv_problem *p)
{
    return patch->planes > 1 ? dnl_most_planes(p) % patch->planes * patch->rows
                             : p->axis[DNL_Y].out % patch->rows;
}

/* Cuts the rows so that the workers' shares are about equal. That changes no result. */
DNL_COLD static void dnl_share_rows(dnl_convolver *c)
{

    const dnl_conv_problem *p = &c->problem;
    dnl_conv_patch *patch = &c->patch;
    /* A box's fixed cost, in rows: its halo, and if it is one call, a pass over the weights. */
    const double halo = 0.15, pixels_a_pass = 4;
    double fixed = halo + (patch->seamless ? pixels_a_pass / (double)patch->width : 0);
    int64_t height = p->axis[DNL_Y].out, best = patch->rows;
    double others = dnl_box_count(patch, p) * (double)patch->rows / (double)height *
                    (double)dnl_div_up(p->outputs, c->outputs);
    double least = 0;
    if (others < (double)(patch->planes * c->workers))
        patch->planes = dnl_div_up((int64_t)(others + 0.99), c->workers);
    bool cuts = c->workers > 1 && patch->planes == 1 && others < 64 * c->workers;
    for (int64_t rows = patch->rows; rows > 0 && cuts; rows--) {
        int64_t each = dnl_div_up((int64_t)(others + 0.99) * dnl_div_up(height, rows), c->workers);
        double longest =
            (double)each * ((double)rows + fixed) * (each < DNL_TASKS_A_WORKER / 2 ? 1.1 : 1);
        if (least == 0 || longest < least) {
            least = longest;
            best = rows;
        }
    }
    patch->rows = best;
    dnl_lay_out_patch(patch, p, 1);
}

/* Decides whether to prefetch the images, and returns the bytes of that for one block of a box. */
DNL_COLD static double dnl_plan_ahead(const dnl_cpu *cpu, dnl_convolver *c)
{
    const dnl_conv_problem *p = &c->problem;
    const dnl_conv_patch *patch = &c->patch;
    double src = (double)(dnl_patch_extent(&p->axis[DNL_Y], patch->folded[DNL_Y], patch->rows) *
                          patch->width * p->axis[DNL_X].stride) *
                 (double)(patch->groups * p->inputs * dnl_type_size(p->src_type));
    double dst = (double)(patch->rows * patch->width * patch->groups * dnl_type_size(p->dst_type));
    double others = (double)c->prepared_bytes + (double)dnl_conv_worker_bytes(c);
    c->far_images =
        dnl_box_count(patch, p) * (src + dst * (double)p->outputs) / c->workers + others >
            (double)cpu->l2_bytes &&
        (!c->whole_boxes || others < 0.6 * (double)cpu->l2_bytes) && patch->planes == 1 &&
        !patch->seamless && p->inputs * dnl_conv_taps(p) >= DNL_SHORTEST_PREFETCHING_K / 3;
    return c->far_images ? 1.2 * (src + dst * (double)c->outputs) : 0;
}

static double dnl_row_prefetch_rate(const dnl_cpu *cpu, dnl_convolver *c)
{
    const dnl_conv_patch *patch = &c->patch;
    int64_t sums = patch->rows * patch->width * patch->groups * c->outputs;
    return dnl_plan_ahead(cpu, c) / (double)sums /
           (double)dnl_max(c->problem.inputs * dnl_conv_taps(&c->problem), 1);
}

/* Short rows would leave a finisher's lanes empty. So if they follow each other in dst, a method
 * does well to keep the sums of a whole box, provided that they stay in L1 or are kept anyway. */
DNL_COLD static void dnl_try_joining_rows(const dnl_backend *backend, dnl_convolver *c,
                                          int64_t sums_pixel, bool kept)
{
    const dnl_conv_problem *p = &c->problem;
    const dnl_conv_patch *patch = &c->patch;
    c->rows_run_on = patch->rows > 1 && patch->width == p->axis[DNL_X].out &&
                     patch->width < 2 * backend->lanes &&
                     dnl_continues(&p->pixel[DNL_Y], &p->pixel[DNL_X]) &&
                     (kept || patch->rows * patch->width * sums_pixel <= backend->cpu->l1_bytes);
}

/* The row that a finisher moves, from sums with the given strides. */
static void dnl_finished_row_dims(const dnl_convolver *c, int64_t sums_pixel, int64_t sums_channel,
                                  dnl_dim *pixels, dnl_dim *channels)
{
    *pixels = c->problem.pixel[DNL_X];
    *channels = c->problem.channel;
    pixels->size = c->patch.width;
    channels->size = c->patch.groups * c->outputs;
    pixels->stride[DNL_SLOT_A] = sums_pixel;
    channels->stride[DNL_SLOT_A] = sums_channel;
}

/* What finishing all of dst costs, beyond the epilogue's arithmetic. */
static double dnl_finishing_cycles(const dnl_setup *s, const dnl_convolver *c, int64_t sums_pixel,
                                   int64_t sums_channel)
{
    dnl_dim pixels, channels;
    dnl_finished_row_dims(c, sums_pixel, sums_channel, &pixels, &channels);

    pixels.size *= c->rows_run_on ? c->patch.rows : 1;
    return dnl_box_count(&c->patch, &c->problem) * (double)(c->rows_run_on ? 1 : c->patch.rows) *
           (double)c->problem.outputs / (double)c->outputs *
           dnl_row_cycles(s->backend, &pixels, &channels, 4, dnl_type_size(c->problem.dst_type));
}

/* ---- Building -------------------------------------------------------------------------------- */

/* Keeps a copy of a method's plan, which starts with its dnl_convolver. */
DNL_COLD static void *dnl_keep_plan(dnl_setup *s, const dnl_convolver *plan, size_t bytes)
{
    dnl_convolver *kept = (dnl_convolver *)dnl_keep(s, bytes);
    if (kept) {
        memcpy(kept, plan, bytes);
        kept->workers = dnl_workers_for(kept->cycles, s->workers);
    }
    return kept;
}

DNL_COLD static void dnl_finish_sum(dnl_program *p, dnl_value sum, const void *output)
{
    dnl_write_output(p, (const dnl_output *)output, sum);
}

DNL_COLD static void dnl_build_finisher(dnl_setup *s, dnl_convolver *c, const dnl_output *out,
                                        int64_t sums_pixel, int64_t sums_channel)
{
    const dnl_conv_problem *p = &c->problem;
    bool several_rows = c->whole_boxes;
    dnl_row_dim pixels, channels;
    dnl_finished_row_dims(c, sums_pixel, sums_channel, &pixels.dim, &channels.dim);
    pixels.dim.size *= c->rows_run_on ? c->patch.rows : 1;
    pixels.widths = dnl_block_widths(p->axis[DNL_X].out * (c->rows_run_on ? p->axis[DNL_Y].out : 1),
                                     pixels.dim.size, p->dynamic_width);
    int64_t block = channels.dim.size,
            total = c->patch.groups > 1 ? p->groups * p->outputs : p->outputs;
    if (several_rows)
        channels.dim.size = dnl_channels_a_move(block, channels.dim.stride[DNL_SLOT_DST],
                                                pixels.dim.stride[DNL_SLOT_DST]);
    /* A wide row goes to only as many planes at once as L1 can hold, if they share its sets. */
    if (pixels.dim.size > s->backend->lanes)
        channels.dim.size =
            dnl_min(channels.dim.size, dnl_rows_in_l1(channels.dim.stride[DNL_SLOT_DST]));
    c->finished_channels = channels.dim.size;
    c->sums_channel = sums_channel;
    channels.widths = dnl_block_widths(block, channels.dim.size, false);
    dnl_expect_width(&channels.widths, total % block % channels.dim.size);
    dnl_map_program program = {out->sum_type, dnl_finish_sum, out};
    dnl_build_mover(s, &c->finisher, &pixels, &channels, program, p->route.slots);
}

/* Adds the stages of a method that has built its own kernels. */
DNL_COLD static void dnl_add_convolver(dnl_setup *s, dnl_convolver *c)
{
    const dnl_conv_problem *p = &c->problem;
    int64_t scratch = c->workers * dnl_conv_worker_bytes(c);
    if (c->patch.zero_point) {
        c->patch.zero_type = s->operands[c->patch.zero_point].held.type;
        s->op->admit = dnl_admit_zero_point;
    }
    if (c->patch.bytes > 0)
        dnl_build_patch(s, &c->patch, p, c->whole_boxes);
    if (dnl_is_constant(s, p->route.b)) {
        c->prepared = dnl_keep_buffer(s, c->prepared_bytes);
        dnl_add_stage(s, dnl_prepare_constant_weights, c, p->route.b, 0);
    } else {
        scratch += c->prepared_bytes;
    }
    dnl_add_stage(s, dnl_run_convolver, c, DNL_NO_SLOT, scratch);

    dnl_conv_job job;
    job.c = c;
    dnl_size_conv(p, NULL, &job.sizes);
    dnl_count_conv_tasks(&job);
    dnl_info *info = &s->op->info;
    info->tasks += job.tasks;
    /* Of several phases it tells of the largest, but first of Winograd's, which round differently.
     */
    int rank = !!strstr(c->name, "winograd") - !!strstr(info->algorithm, "winograd");
    if (rank < 0 || (rank == 0 && p->inputs * dnl_conv_taps(p) < info->kc))
        return;
    info->algorithm = c->name;
    info->mr = c->tile.mr;
    info->nr = c->tile.nr;
    info->mc = c->patch.planes * c->patch.rows * c->patch.width;
    info->nc = c->patch.groups * c->outputs;
    info->kc = p->inputs * dnl_conv_taps(p);
    info->splits = 1;
}

#endif

/* ================================================================================================
 * src/ops/conv/terms.h
 * ============================================================================================= */

/* A convolution's sum as a BRGEMM: which of its four loops (channels, and the taps along each axis)
 * become the kernel's k, and the list of terms that the rest make. The weights are packed in the
 * same order, so each term's are the next run of them. */
#ifndef DNL_OPS_CONV_TERMS_H
#define DNL_OPS_CONV_TERMS_H

enum { DNL_INPUTS = DNL_AXES, DNL_SUMMED_LOOPS };
enum { DNL_MAX_TAPS = 1 << 22 }; /* each may be a term, which creation lists */

typedef struct dnl_terms {
    /* For each axis, and for the input channels: */
    int64_t size[DNL_SUMMED_LOOPS];   /* with any padding */
    int64_t patch[DNL_SUMMED_LOOPS];  /* bytes */
    int64_t packed[DNL_SUMMED_LOOPS]; /* steps along the packed weights' k */
    int order[DNL_SUMMED_LOOPS];      /* innermost first */
    int64_t k, k_stride, count;
} dnl_terms;

/* `inputs` is a group's channels with their padding. Loops that continue the innermost join its k,
 * unless that makes a term too long to be a block of the cache. */
DNL_COLD static dnl_terms dnl_order_terms(const dnl_conv_patch *patch, const dnl_conv_problem *p,
                                          int64_t inputs)
{
    enum { LONGEST_TERM = 1024 };
    dnl_terms t;
    for (int i = 0; i < DNL_SUMMED_LOOPS; i++) {
        t.size[i] = i == DNL_INPUTS ? inputs : p->axis[i].taps;
        t.patch[i] = i == DNL_INPUTS ? patch->channel : patch->tap[i];
    }
    /* With pixels in the lanes, the taps along a row read the same cache lines, so they
     * go first. */
    bool row_first = patch->planar && !patch->folded[DNL_X] && p->axis[DNL_X].taps >= 3 &&
                     p->axis[DNL_X].dilation < 16;
    int count = 0;
    if (row_first)
        t.order[count++] = DNL_X;
    t.order[count++] = DNL_INPUTS;
    for (int folded = 1; folded >= 0; folded--)
        for (int axis = DNL_X - row_first; axis >= 0; axis--)
            if (patch->folded[axis] == (folded == 1) && !patch->trimmed[axis])
                t.order[count++] = axis;
    for (int axis = 0; axis < DNL_AXES; axis++)
        if (patch->trimmed[axis])
            t.order[count++] = axis;

    int64_t steps = 1;
    bool continues = true;
    t.k = 1;
    t.k_stride = t.patch[t.order[0]];
    for (int i = 0; i < DNL_SUMMED_LOOPS; i++) {
        int loop = t.order[i];
        bool fits = i == 0 || (t.k * t.size[loop] <= LONGEST_TERM &&
                               (loop == DNL_INPUTS || !patch->trimmed[loop]));
        continues = continues && (t.size[loop] == 1 || (t.patch[loop] == t.k * t.k_stride && fits));
        t.k *= continues ? t.size[loop] : 1;
        t.packed[loop] = steps;
        steps *= t.size[loop];
    }
    t.count = t.k ? steps / t.k : 0;
    return t;
}

/* The offset in the patch of a given step along the packed weights' k. */
static int64_t dnl_patch_offset(const dnl_terms *t, int64_t step)
{
    int64_t offset = 0;
    for (int i = 0; i < DNL_SUMMED_LOOPS; i++)
        offset += dnl_next_digit(&step, t->size[t->order[i]]) * t->patch[t->order[i]];
    return offset;
}

/* Lists the terms as offsets. The patch is B if it is planar, and otherwise A. */
DNL_COLD static const dnl_pair *dnl_list_terms(dnl_setup *s, const dnl_terms *t, bool planar,
                                               int64_t weights_step)
{
    dnl_pair *pairs = (dnl_pair *)dnl_keep(s, (size_t)t->count * sizeof(dnl_pair));
    for (int64_t i = 0; pairs && i < t->count; i++) {
        const void *patch = (const void *)(uintptr_t)dnl_patch_offset(t, i * t->k);
        const void *weights = (const void *)(uintptr_t)(i * weights_step);
        pairs[i].a = planar ? weights : patch;
        pairs[i].b = planar ? patch : weights;
    }
    return pairs;
}

#endif

/* ================================================================================================
 * src/ops/conv/weights.h
 * ============================================================================================= */

/* Packs a convolution's weights in the order of its terms. */
#ifndef DNL_OPS_CONV_WEIGHTS_H
#define DNL_OPS_CONV_WEIGHTS_H

/* ---- Weights as B ---------------------------------------------------------------------------- */

/* [group][panel][k][column]. They are packed a tap at a time if their inputs or outputs are
 * adjacent. In PyTorch's order only the taps are, so those are transposed, an input at a time. */
typedef struct dnl_weight_panels {
    dnl_packer packer;
    int64_t tap[DNL_AXES];                   /* bytes in a panel */
    int64_t term_bytes, panel_bytes, panels; /* the last is for one group */
    int64_t taps_a_call;                     /* 0 if it goes by the packer */
    int64_t source_start, panel_start;       /* of a call's taps, which may run backward */
    dnl_kernel by_taps[DNL_MAX_GROUP][2];    /* [the input's place in its group][the last panel] */
} dnl_weight_panels;

DNL_COLD static void dnl_build_tap_packer(dnl_setup *s, dnl_weight_panels *w,
                                          const dnl_conv_problem *p)
{
    const dnl_packer *packer = &w->packer;
    dnl_dim taps = dnl_copy_dim(1, 0, 0);
    for (int axis = DNL_X; axis >= 0; axis--) {
        dnl_dim outer = dnl_copy_dim(p->axis[axis].taps, p->axis[axis].tap_stride, w->tap[axis]);
        if (taps.size == 1)
            taps = outer;
        else if (outer.size == 1 || dnl_continues(&outer, &taps))
            taps.size *= outer.size;
        else
            break;
    }
    w->taps_a_call = taps.size;
    if (taps.stride[DNL_SLOT_A] < 0) {
        w->source_start = (taps.size - 1) * taps.stride[DNL_SLOT_A];
        w->panel_start = (taps.size - 1) * taps.stride[DNL_SLOT_DST];
        taps = dnl_copy_dim(taps.size, -taps.stride[DNL_SLOT_A], -taps.stride[DNL_SLOT_DST]);
    }

    dnl_type from = packer->from.type, to = packer->to.type;
    dnl_dim cols = dnl_copy_dim(packer->width, packer->from.line, packer->to.line);
    bool transposes = dnl_must_transpose(&taps, &cols, dnl_type_size(from));
    dnl_place word = dnl_place_of(DNL_SLOT_DST, dnl_bits_type((int)packer->to.line));
    for (int i = 0; i < packer->to.group; i++) {
        dnl_program program = dnl_new_program(s);
        dnl_value x = transposes ? dnl_lane_input(&program)
                                 : dnl_lane_load(&program, dnl_place_of(DNL_SLOT_A, from));
        x = dnl_lane_repack(&program, from, to, x);
        if (dnl_is_integer(to) && i + 1 < packer->to.group) /* its sign would spread */
            x = dnl_lane_with_bits(&program, DNL_LANE_AND, x, (1U << 8 * dnl_type_size(to)) - 1);
        if (i > 0)
            x = dnl_lane_join(&program, dnl_lane_load(&program, word), x, to, i);
        dnl_lane_store(&program, word, x);
        dnl_kernel_desc desc;
        dnl_describe_kernel(&desc, transposes ? DNL_METHOD_TRANSPOSE : DNL_METHOD_MAP, &taps, &cols,
                            &program);
        desc.format.a = from;
        desc.row_counts = DNL_ROWS_EXACT;
        desc.layout[DNL_SLOT_DST].padded = true;
        dnl_build_full_and_last(s, &desc, p->outputs, w->by_taps[i]);
    }
}

DNL_COLD static void dnl_build_weight_panels(dnl_setup *s, dnl_weight_panels *w,
                                             const dnl_conv_problem *p, const dnl_terms *t,
                                             const dnl_tile *tile)
{
    dnl_packer *packer = &w->packer;
    int size = dnl_type_size(p->weights_type);
    packer->from = dnl_view_of(p->weights_type, p->outputs > 1 ? p->weights_output : size,
                               p->inputs > 1 ? p->weights_input : size);
    packer->width = tile->nr;
    packer->lines = p->outputs;
    packer->k = p->inputs;
    packer->block_k = dnl_max(p->inputs, 1);
    packer->granule = dnl_granule(tile);
    dnl_lay_out_pack(packer, tile->format.b, tile->format.group, s->backend->lanes);

    int64_t step_bytes = packer->to.k / tile->format.group;
    for (int axis = 0; axis < DNL_AXES; axis++)
        w->tap[axis] = t->packed[axis] * step_bytes;
    w->term_bytes = t->k * step_bytes;
    w->panel_bytes = t->count * w->term_bytes;
    w->panels = dnl_div_up(p->outputs, tile->nr);
    bool scattered = p->weights_input != size && packer->from.line != size;
    if (p->inputs > 0 && scattered && dnl_conv_taps(p) > 1)
        dnl_build_tap_packer(s, w, p);
    else if (p->inputs > 0)
        dnl_build_packer(s->backend, packer);
}

/* Packs one panel, counted through all the groups, and returns where it is. */
static char *dnl_pack_weight_panel(const dnl_weight_panels *w, const dnl_conv_problem *p,
                                   const char *weights, char *packed, int64_t panel)
{
    const dnl_packer *packer = &w->packer;
    int64_t first = panel % w->panels * packer->width,
            cols = dnl_min(packer->width, p->outputs - first);
    char *start = packed + panel * w->panel_bytes;
    if (cols < packer->width || (w->taps_a_call && packer->granule > packer->to.group))
        memset(start, 0, (size_t)w->panel_bytes);
    for (int64_t tap = 0; tap < dnl_conv_taps(p) && p->inputs > 0;
         tap += dnl_max(w->taps_a_call, 1)) {
        const char *from =
            weights + panel / w->panels * p->weights_group + first * p->weights_output;
        char *to = start;
        int64_t rest = tap;
        for (int axis = DNL_X; axis >= 0; axis--) {
            int64_t index = dnl_next_digit(&rest, p->axis[axis].taps);
            from += index * p->axis[axis].tap_stride;
            to += index * w->tap[axis];
        }
        if (!w->taps_a_call)
            dnl_pack(packer, from, to, cols, p->inputs);
        for (int64_t k = 0; w->taps_a_call && k < p->inputs; k++) {
            dnl_call call;
            call.rows = w->taps_a_call;
            call.slot[DNL_SLOT_A] = (char *)from + w->source_start + k * packer->from.k;
            call.slot[DNL_SLOT_DST] = to + w->panel_start + dnl_view_offset(&packer->to, 0, k);
            dnl_call_kernel(&w->by_taps[k & (packer->to.group - 1)][cols < packer->width], &call);
        }
    }
    return start;
}

/* Describes a kernel that multiplies pixels of a patch by those panels. */
static void dnl_describe_patch_product(dnl_kernel_desc *desc, const dnl_conv_patch *patch,
                                       const dnl_terms *t, const dnl_weight_panels *w,
                                       const dnl_tile *tile)
{
    dnl_layout a = {patch->output[DNL_X], t->k_stride * tile->format.group, false};
    dnl_layout b = {w->packer.to.k, w->packer.to.line, true};
    dnl_use_tile(desc, tile);
    desc->layout[DNL_SLOT_A] = a;
    desc->layout[DNL_SLOT_B] = b;
    desc->b_panel = w->panel_bytes;
    desc->k = t->k;
    desc->batch = DNL_BATCH_LIST;
}

/* ---- Weights in any other layout ------------------------------------------------------------- */

DNL_COLD static void dnl_store_as_f32(dnl_program *p, dnl_value x, const void *type)
{
    dnl_lane_store(p, dnl_place_of(DNL_SLOT_DST, DNL_F32),
                   dnl_lane_widen(p, *(const dnl_type *)type, x));
}

/* From all the weights to a copy with the given strides for the axes, inputs, outputs and groups.
 */
DNL_COLD static void dnl_weights_space(const dnl_conv_problem *p,
                                       const int64_t to[DNL_SUMMED_LOOPS + 2], dnl_space *space)
{
    const int64_t sizes[] = {p->axis[DNL_Z].taps, p->axis[DNL_Y].taps, p->axis[DNL_X].taps,
                             p->inputs,           p->outputs,          p->groups};
    const int64_t from[] = {p->axis[DNL_Z].tap_stride, p->axis[DNL_Y].tap_stride,
                            p->axis[DNL_X].tap_stride, p->weights_input,
                            p->weights_output,         p->weights_group};
    space->rank = DNL_COUNT(sizes);
    for (int i = 0; i < space->rank; i++)
        space->dim[i] = dnl_copy_dim(sizes[i], from[i], to[i]);
}

/* A map of them to such a copy, in f32. */
DNL_COLD static const dnl_mapper *dnl_build_weight_copy(dnl_setup *s, const dnl_conv_problem *p,
                                               const int64_t to[DNL_SUMMED_LOOPS + 2])
{
    dnl_space space;
    dnl_weights_space(p, to, &space);
    dnl_route route = {DNL_SLOT_A, DNL_SLOT_A, DNL_SLOT_DST, DNL_SLOT_FREE, p->route.b};
    dnl_map_program program = {p->weights_type, dnl_store_as_f32, &p->weights_type};
    return dnl_build_mapper(s, &space, route, program);
}

static void dnl_copy_weights(const dnl_mapper *copy, const char *weights, char *to)
{
    dnl_frame frame;
    frame.call.slot[DNL_SLOT_A] = (char *)weights;
    frame.call.slot[DNL_SLOT_DST] = to;
    frame.executor = NULL;
    dnl_run_mapper(copy, &frame);
}

#endif

/* ================================================================================================
 * src/ops/conv/trim.h
 * ============================================================================================= */

/* Under a kernel that is large beside the image, many of the products are with padding. Along a
 * trimmed axis, those are left out:
 *
 *     src        . . a b c d . .
 *     output 0   . . x x x           with five taps, and two zeros on each side,
 *     output 1     . x x x x         6 of the 20 products are with padding
 *     output 2       x x x x .
 *     output 3         x x x . .
 *
 * Along an axis where a kernel call makes one output, it takes only that output's taps. Along the
 * outermost one where it makes several, it is repeated for each tap, with only that tap's outputs.
 * So there can be one trimmed axis of each kind.
 *
 * Zero times infinity is NaN, so nothing is left out unless all the weights are finite. */
#ifndef DNL_OPS_CONV_TRIM_H
#define DNL_OPS_CONV_TRIM_H

enum { DNL_MOST_TRIMMED_TAPS = 32, DNL_MOST_TRIMMED_OUTPUTS = 4096 };

/* Of `count` outputs from `start`, those for which a tap is inside src. */
static inline dnl_reach dnl_outputs_of_tap(const dnl_axis *axis, int64_t tap, int64_t start,
                                           int64_t count)
{
    return dnl_reach_of(axis, true, tap, axis->in, start, count);
}

static inline dnl_reach dnl_taps_of_output(const dnl_axis *axis, int64_t output)
{
    dnl_axis exchanged = *axis;
    exchanged.stride = axis->dilation;
    exchanged.dilation = axis->stride;
    return dnl_outputs_of_tap(&exchanged, output, 0, axis->taps);
}

/* The share of the products that trimming an axis would keep. */
DNL_COLD static double dnl_share_kept(const dnl_axis *axis)
{
    if (axis->taps == 1 || axis->taps > DNL_MOST_TRIMMED_TAPS ||
        axis->out > DNL_MOST_TRIMMED_OUTPUTS)
        return 1;
    int64_t kept = 0;
    for (int64_t tap = 0; tap < axis->taps; tap++) {
        dnl_reach outputs = dnl_outputs_of_tap(axis, tap, 0, axis->out);
        kept += outputs.end - outputs.first;
    }
    return (double)kept / (double)(axis->taps * axis->out);
}

#endif

/* ================================================================================================
 * src/ops/conv/direct.h
 * ============================================================================================= */

/* Direct convolution with output channels in the lanes: each row of a box is one BRGEMM, whose rows
 * are the pixels and whose terms are the taps. It takes every type and every geometry.
 *
 * Rows too short to fill a register tile go into a seamless patch, so that a whole box is one
 * BRGEMM. Weights too deep for L2 are taken a few terms at a time, for all the box's rows. */
#ifndef DNL_OPS_CONV_DIRECT_H
#define DNL_OPS_CONV_DIRECT_H

/* The kernels for a call with so many pixels, or with any number if that is 0. */
typedef struct dnl_direct_kernels {
    int64_t pixels;
    dnl_kernel kernels[2]; /* [the last channels] */
} dnl_direct_kernels;

typedef struct dnl_direct {
    dnl_convolver base;
    dnl_method method;
    dnl_terms terms;
    const dnl_pair *pairs;
    dnl_weight_panels panels;
    int64_t terms_a_call;
    int64_t sums_pixel; /* 0 if the kernels write dst themselves */
    int64_t sums_row;   /* 0 if each row is finished before the next is begun */
    bool far_weights;
    /* A call makes a piece of a box: a row, a plane or all of it. These are the bytes to the next.
     */
    int outermost; /* the piece's outermost axis, where Z stands for the planes */
    int64_t patch_piece, sums_piece;
    bool by_taps;     /* that axis is trimmed */
    int trimmed_axis; /* one further out that is trimmed, if terms_an_outer_tap is not 0 */
    int64_t terms_a_tap,
        terms_an_outer_tap; /* the first are all the terms, unless it goes by taps */
    bool checks_weights;

    dnl_direct_kernels *sizes; /* they end with one of no pixels */
    dnl_kernel summing[2];     /* [the last panel]: a row of ones, or of zeros, times the weights */
} dnl_direct;

/* The weights that come after a block's terms up to `term`. */
static dnl_region dnl_weights_ahead(const dnl_direct *d, const dnl_conv_block *block, int64_t term)
{
    const dnl_convolver *c = &d->base;
    int64_t per_output = d->panels.panel_bytes / c->tile.nr, next = block->output;
    if (term >= d->terms.count) {
        term = 0;
        next = next + c->outputs < c->problem.outputs ? next + c->outputs : 0;
    }
    dnl_region ahead = {block->weights + next * per_output + term * d->panels.term_bytes,
                        dnl_min(d->terms_a_call, d->terms.count - term) * d->panels.term_bytes,
                        d->panels.panel_bytes,
                        dnl_div_up(dnl_min(c->outputs, c->problem.outputs - next), c->tile.nr)};
    return ahead;
}

static inline dnl_direct_kernels *dnl_kernels_for(const dnl_direct *d, int64_t pixels)
{
    dnl_direct_kernels *size = d->sizes;
    while (size->pixels != pixels && size->pixels != 0)
        size++;
    return size;
}

/* Makes the sums of one piece, from its pixel `first` on. The call has the pixels and the terms. */
static inline void dnl_multiply_piece(const dnl_direct *d, const dnl_conv_block *block,
                                      int64_t piece, int64_t first, dnl_region *ahead,
                                      dnl_call *call)
{
    const dnl_convolver *c = &d->base;
    const dnl_conv_problem *p = &c->problem;
    const dnl_conv_patch *patch = &c->patch;
    const dnl_kernel *kernel =
        &dnl_kernels_for(d, call->rows)->kernels[block->outputs < c->outputs];
    const char *pixels = block->patch + piece * d->patch_piece + first * patch->output[DNL_X];
    for (int64_t group = 0; group < block->box.groups; group++) {
        dnl_look_ahead_from_row(block, piece, group, ahead);
        call->slot[DNL_SLOT_A] = (char *)pixels + group * p->inputs * patch->channel;
        call->slot[DNL_SLOT_B] =
            (char *)block->weights +
            d->panels.panel_bytes * (group * d->panels.panels + block->output / c->tile.nr);
        if (d->sums_pixel)
            call->slot[DNL_SLOT_DST] = call->slot[DNL_SLOT_PARTIAL] =
                block->scratch + piece * d->sums_piece + first * d->sums_pixel +
                4 * group * p->outputs;
        else
            dnl_aim_at_output(c, block, piece, group * p->outputs, call);
        dnl_call_kernel(kernel, call);
    }
}

/* Narrows a piece's call, whose terms start at `term`, to the products that are not with padding.
 * Returns its first pixel. */
static int64_t dnl_trim_call(const dnl_direct *d, const dnl_box *box, int64_t piece, int64_t term,
                             dnl_call *call)
{
    const dnl_axis *axis = d->base.problem.axis;
    int64_t tap = term / d->terms_a_tap;
    if (d->terms_an_outer_tap) {
        int64_t output = d->trimmed_axis == DNL_Y
                             ? box->y + piece % box->rows
                             : box->z + (axis[DNL_Z].out == 1    ? 0
                                         : d->outermost == DNL_Y ? piece
                                                                 : piece / box->rows);
        dnl_reach taps = dnl_taps_of_output(&axis[d->trimmed_axis], output);
        int64_t start = tap * d->terms_a_tap, end = term + call->count;
        int64_t first = dnl_min(dnl_max(term, start + taps.first * d->terms_an_outer_tap), end);
        call->count = dnl_max(dnl_min(end, start + taps.end * d->terms_an_outer_tap) - first, 0);
        call->pairs = d->pairs + first;
    }
    if (!d->by_taps)
        return 0;
    const int64_t starts[] = {box->z, box->y, box->x},
                  counts[] = {box->planes, box->rows, box->width};
    int64_t pixels = call->rows / counts[d->outermost];
    dnl_reach outputs =
        dnl_outputs_of_tap(&axis[d->outermost], tap, starts[d->outermost], counts[d->outermost]);
    call->rows = call->count ? (outputs.end - outputs.first) * pixels : 0;
    return outputs.first * pixels;
}

static void dnl_compute_direct(const dnl_convolver *c, dnl_conv_block *block)
{
    const dnl_direct *d = (const dnl_direct *)c;
    const dnl_box *box = &block->box;
    int64_t rows = box->planes * box->rows, term = 0;
    int64_t pieces = d->outermost == DNL_X ? rows : d->outermost == DNL_Y ? box->planes : 1;
    bool trims = (d->by_taps || d->terms_an_outer_tap) &&
                 (!d->checks_weights || block->weights[c->prepared_bytes - 1]);
    if (d->by_taps)
        memset(block->scratch, 0, (size_t)(rows * d->sums_row));
    dnl_region ahead[DNL_MOST_REGIONS];
    dnl_call call;
    call.ahead = ahead;
    block->weights += box->group * d->panels.panels * d->panels.panel_bytes;
    do {
        int64_t count =
            dnl_min(d->terms_a_call, d->terms_a_tap - (d->by_taps ? term % d->terms_a_tap : term));
        call.partials = term > 0 || d->by_taps;
        for (int64_t piece = 0; piece < pieces; piece++) {
            call.rows = box->width * (d->outermost == DNL_X   ? 1
                                      : d->outermost == DNL_Y ? box->rows
                                                              : rows);
            call.count = count;
            call.pairs = d->pairs + term;
            int64_t first = trims ? dnl_trim_call(d, box, piece, term, &call) : 0;
            if (d->far_weights)
                ahead[0] = dnl_parts_of_region(dnl_weights_ahead(d, block, term + count), piece,
                                               piece + 1, pieces);
            if (call.rows > 0)
                dnl_multiply_piece(d, block, piece, first, ahead + d->far_weights, &call);
            if (d->sums_pixel && !d->sums_row)
                dnl_finish_rows(c, block, piece, 1, block->scratch, 0);
        }
        term += count;
    } while (term < d->terms.count);

    for (int64_t plane = 0; d->sums_row && plane < box->planes; plane++) {
        if (plane > 0)
            dnl_next_plane(c, block);
        dnl_finish_rows(c, block, 0, box->rows, block->scratch + plane * box->rows * d->sums_row,
                        d->sums_row);
    }
}

static void dnl_prepare_direct(const dnl_convolver *c, const char *weights, char *prepared,
                               int64_t panel)
{
    static const int16_t wide_ones[] = {1, 1};
    static const uint8_t ones[] = {1, 1, 1, 1};
    static const float zero = 0;
    const dnl_direct *d = (const dnl_direct *)c;
    dnl_call call;
    call.slot[DNL_SLOT_B] =
        dnl_pack_weight_panel(&d->panels, &c->problem, weights, prepared, panel);
    if (!c->sums_slot && !d->checks_weights)
        return;
    int64_t first = panel % d->panels.panels * c->tile.nr;
    call.rows = 1;
    call.slot[DNL_SLOT_A] = d->checks_weights             ? (char *)&zero
                            : c->tile.format.a == DNL_S16 ? (char *)wide_ones
                                                          : (char *)ones;
    call.slot[DNL_SLOT_DST] =
        prepared + c->sums_offset + 4 * (panel / d->panels.panels * c->problem.outputs + first);
    dnl_call_kernel(&d->summing[c->problem.outputs - first < c->tile.nr], &call);
}

/* The weights are finite if their products with zeros add up to zeros. The last byte says so. */
static void dnl_conclude_direct(const dnl_convolver *c, char *prepared)
{
    const uint32_t *sums = (const uint32_t *)(void *)(prepared + c->sums_offset);
    uint32_t bits = 0;
    for (int64_t i = 0; i < c->problem.groups * c->problem.outputs; i++)
        bits |= sums[i];
    prepared[c->prepared_bytes - 1] = (char)((bits & ~DNL_F32_SIGN) == 0);
}

#endif

/* ================================================================================================
 * src/ops/conv/direct_plan.h
 * ============================================================================================= */

/* Chooses direct convolution's patch, blocks and trimmed axis by estimated cycles, and builds its
 * kernels. */
#ifndef DNL_OPS_CONV_DIRECT_PLAN_H
#define DNL_OPS_CONV_DIRECT_PLAN_H

/* ---- Planning -------------------------------------------------------------------------------- */

/* Few channels to a group would leave the movers' lanes empty, so a box then takes several groups.
 */
DNL_COLD static int64_t dnl_groups_in_box(const dnl_conv_problem *p, int lanes)
{
    return dnl_even_block(
        p->groups, dnl_max(2 * (int64_t)lanes / dnl_max(dnl_min(p->inputs, p->outputs), 1), 1), 1);
}

/* Folds whatever would leave a seam, and takes enough pixels to fill several register tiles. */
DNL_COLD static void dnl_size_seamless_patch(const dnl_cpu *cpu, const dnl_conv_problem *p,
                                             dnl_conv_patch *patch)
{
    enum { PIXELS = 144, FEW_PIXELS = 32 };
    const dnl_axis *y = &p->axis[DNL_Y];
    bool stacks = y->out * p->axis[DNL_X].out <= FEW_PIXELS && dnl_most_planes(p) > 1;
    patch->seamless = patch->folded[DNL_Z] = patch->folded[DNL_X] = true;
    patch->folded[DNL_Y] = stacks || y->stride > 1 || dnl_is_smaller_folded(y, y->out);
    patch->width = p->axis[DNL_X].out;
    patch->rows = 1;
    dnl_lay_out_patch(patch, p, 1);
    int64_t most = dnl_min(PIXELS / patch->width, cpu->l2_bytes / dnl_max(patch->output[DNL_Y], 1));
    patch->rows = dnl_even_block(y->out, most, 1);
    patch->planes = stacks ? dnl_even_block(dnl_most_planes(p), most / y->out, 1) : 1;
    dnl_lay_out_patch(patch, p, 1);
}

/* Blocks of output channels, and of terms, whose weights stay in L2. */
DNL_COLD static void dnl_block_direct_weights(const dnl_cpu *cpu, dnl_direct *d)
{
    dnl_convolver *c = &d->base;
    const dnl_conv_problem *p = &c->problem;
    int64_t budget = cpu->l2_bytes / 4, terms = dnl_max(d->terms.count, 1);
    int64_t per_term = dnl_max(d->terms.k, 1) * dnl_type_size(c->tile.format.b);
    bool whole = c->patch.groups > 1;
    c->outputs =
        whole ? p->outputs : dnl_even_block(p->outputs, budget / (terms * per_term), c->tile.nr);
    whole |= terms * per_term * c->tile.nr <= budget * 3 / 2;
    terms = dnl_max(d->terms_a_tap, 1);
    d->terms_a_call = whole ? terms : dnl_even_block(terms, budget / (per_term * c->tile.nr), 1);
}

DNL_COLD static double dnl_direct_cycles(const dnl_setup *s, const dnl_direct *d,
                                         const dnl_product *product)
{
    const double call = 30, trip = 2, lower_tiles = 1.03;

    const dnl_convolver *c = &d->base;
    const dnl_conv_problem *p = &c->problem;
    const dnl_conv_patch *patch = &c->patch;
    const dnl_cpu *cpu = s->backend->cpu;
    double boxes = dnl_box_count(patch, p), depth = (double)(d->terms.k * d->terms.count);
    double calls =
        boxes * (double)(patch->rows * patch->groups * patch->width) / (double)product->m;
    double scale = d->method == DNL_METHOD_TILES ? (double)dnl_conv_taps(p) * 0.5 + 0.5
                   : product->k                  ? depth / (double)product->k
                                                 : 1;
    double multiplies = calls * (c->tile.cycles * scale + call);
    for (int i = 0; i < DNL_AXES; i++)
        multiplies *= patch->trimmed[i] ? dnl_share_kept(&p->axis[i]) : 1;
    if (d->terms_an_outer_tap)
        multiplies += calls * call;
    if (d->by_taps) /* each is another trip through the sums */
        multiplies = lower_tiles * multiplies +
                     calls * (double)p->axis[d->outermost].taps *
                         (2 * call +
                          trip * (double)(product->m * dnl_div_up(p->outputs, s->backend->lanes)));
    if (d->checks_weights && !dnl_is_constant(s, p->route.b))
        multiplies += depth * (double)(p->groups * dnl_div_up(p->outputs, s->backend->lanes)) * 2;
    double weights = depth * (double)(patch->groups * p->outputs * dnl_type_size(c->tile.format.b));
    double waiting = weights <= (double)cpu->l2_bytes
                         ? 0
                         : boxes / (double)patch->planes * dnl_stream_cycles(cpu, weights);
    double copied = !patch->in_place ? boxes
                    : patch->bytes   ? dnl_smaller(boxes, 2 * (double)p->batch.size)
                                     : 0;
    return boxes / (double)patch->planes * dnl_cycles_a_box + dnl_overlapped(multiplies, waiting) +
           copied * dnl_patch_cycles(s->backend, patch, p) +
           (d->sums_pixel ? dnl_finishing_cycles(s, c, d->sums_pixel, 4) : 0);
}

/* Gives the trimmed axes, which are bits, their parts. Returns false if they cannot all be. */
DNL_COLD static bool dnl_choose_pieces(dnl_direct *d, bool seamless, int trimmed)
{
    const dnl_conv_problem *p = &d->base.problem;
    d->outermost = !seamless || trimmed >> DNL_X ? DNL_X : trimmed >> DNL_Y ? DNL_Y : DNL_Z;
    d->by_taps = trimmed >> d->outermost;
    for (int i = 0; i < DNL_AXES; i++)
        d->base.patch.trimmed[i] = trimmed >> i & 1;
    d->trimmed_axis = trimmed >> DNL_Y & 1 && d->outermost == DNL_X ? DNL_Y : DNL_Z;
    d->checks_weights = trimmed && !dnl_is_integer(p->weights_type);
    bool planes_are_images = d->outermost == DNL_Z && p->axis[DNL_Z].out == 1;
    return !(trimmed & 1 << DNL_Z && (d->trimmed_axis == DNL_Y || planes_are_images));
}

/* Lets kernels read a channels-last src where it is, if they take its type, and if few boxes or
 * none meet padding. */
DNL_COLD static void dnl_try_in_place(const dnl_cpu *cpu, dnl_convolver *c)
{
    const dnl_conv_problem *p = &c->problem;
    const dnl_axis *x = &p->axis[DNL_X];
    dnl_conv_patch *patch = &c->patch;
    int64_t size = dnl_type_size(p->src_type);
    if (patch->type != p->src_type || p->src_channel != size || p->inputs == 0 ||
        patch->channels != patch->groups * p->inputs || x->src_stride < patch->channels * size ||
        x->stride > x->in || dnl_rows_in_l1(x->stride * x->src_stride) < c->tile.mr)
        return;
    /* Only along a single long row can some boxes be copied and others not. */
    bool long_row = (p->dynamic_width || x->out > 2 * patch->width) &&
                    (double)dnl_patch_extent(x, false, patch->width) * (double)x->src_stride <
                        (double)cpu->l2_bytes / 4;
    for (int i = DNL_Z; i < DNL_X; i++)
        long_row = long_row && p->axis[i].in * p->axis[i].taps * p->axis[i].out == 1 &&
                   p->axis[i].pad == 0;
    if (dnl_has_padding(p) && !long_row)
        return;
    patch->in_place = true;
    DNL_CLEAR(patch->folded);
    dnl_lay_out_patch(patch, p, 1);
}

DNL_COLD static bool dnl_plan_direct_by(const dnl_setup *s, const dnl_conv_problem *p,
                                        dnl_method method, bool seamless, int trimmed,
                                        dnl_direct *d)
{
    enum { WIDEST = 256 };
    dnl_convolver *c = &d->base;
    dnl_conv_patch *patch = &c->patch;
    DNL_CLEAR(*d);
    c->problem = *p;
    d->method = method;
    if (!dnl_choose_pieces(d, seamless, trimmed))
        return false;
    /* A matrix unit takes each tap's channels in granules of its own choice, so it is asked about
     * one. The format may follow the number of pixels, which is only known roughly at first. */
    int64_t pixels = p->axis[DNL_X].out * (d->outermost < DNL_X ? p->axis[DNL_Y].out : 1) *
                     (d->outermost < DNL_Y ? dnl_most_planes(p) : 1);
    dnl_product product =
        dnl_product_of(method, p->src_type, p->weights_type, dnl_min(pixels, WIDEST), p->outputs,
                       p->inputs * (method == DNL_METHOD_TILES ? 1 : dnl_conv_taps(p)));
    product.any_rows = p->dynamic_width;
    product.may_narrow = s->options->math == DNL_MATH_BF16;
    product.may_shift = true;
    if (!s->backend->tile(s->backend, &product, &c->tile))
        return false;
    if (trimmed && (p->has_zero_point || dnl_shift_between(p->src_type, c->tile.format.a)))
        return false; /* the padding is not stored as zeros */

    int64_t inputs = dnl_round_up(p->inputs, dnl_granule(&c->tile));
    patch->type = c->tile.format.a;
    patch->groups = inputs == p->inputs ? dnl_groups_in_box(p, s->backend->lanes) : 1;
    patch->channels = patch->groups * inputs;
    if (seamless)
        dnl_size_seamless_patch(s->backend->cpu, p, patch);
    else
        dnl_size_patch(s->backend->cpu, p, WIDEST, 1, patch);
    if (!seamless && !trimmed)
        dnl_try_in_place(s->backend->cpu, c);
    d->terms = dnl_order_terms(patch, p, inputs);
    d->terms_a_tap = d->terms.count / (d->by_taps ? p->axis[d->outermost].taps : 1);
    if (d->trimmed_axis < d->outermost && patch->trimmed[d->trimmed_axis])
        d->terms_an_outer_tap = d->terms_a_tap / p->axis[d->trimmed_axis].taps;
    dnl_block_direct_weights(s->backend->cpu, d);

    bool keeps_box = seamless || d->terms_a_call < d->terms.count;
    bool writes_dst = !keeps_box && (patch->groups == 1 || p->outputs >= s->backend->lanes / 2) &&
                      p->channel.stride[DNL_SLOT_DST] == dnl_type_size(p->dst_type);
    d->sums_pixel = writes_dst ? 0 : dnl_odd_lines(4 * patch->groups * c->outputs);
    if (!writes_dst)
        dnl_try_joining_rows(s->backend, c, d->sums_pixel, keeps_box);
    d->sums_row = keeps_box || c->rows_run_on ? patch->width * d->sums_pixel : 0;
    c->cycles = dnl_direct_cycles(s, d, &product);
    return true;
}

/* `other` is room to work in. */
DNL_COLD static void dnl_plan_direct(const dnl_setup *s, const dnl_conv_problem *p, dnl_direct *d,
                                     dnl_direct *other)
{
    enum { SHORT_ROW = 40 };
    const double worth_trimming = 0.97;
    bool short_rows = p->axis[DNL_X].out <= SHORT_ROW && !p->dynamic_width;
    int worthy = 0;
    for (int i = 0; i < DNL_AXES && !p->dynamic_width && p->inputs > 0; i++)
        worthy |= (dnl_share_kept(&p->axis[i]) < worth_trimming) << i;
    dnl_plan_direct_by(s, p, DNL_METHOD_BROADCAST, false, 0, d);
    for (int trimmed = 0; trimmed <= worthy; trimmed++) {
        for (int i = !trimmed; i < (trimmed ? 2 : 4) && !(trimmed & ~worthy); i++) {
            bool seamless = i & 1;
            if ((short_rows || !seamless) &&
                dnl_plan_direct_by(s, p, i & 2 ? DNL_METHOD_TILES : DNL_METHOD_BROADCAST, seamless,
                                   trimmed, other) &&
                other->base.cycles < d->base.cycles)
                *d = *other;
        }
    }
}

/* ---- Building -------------------------------------------------------------------------------- */

/* An integer src with a zero point or a shift needs the sum of each output channel's weights. */
DNL_COLD static void dnl_take_zero_point(dnl_convolver *c, dnl_output *out)
{
    out->src_shift = c->patch.shift = dnl_shift_between(c->problem.src_type, c->tile.format.a);
    c->patch.zero_point = out->src_zero;
    if (!out->src_zero && !out->src_shift)
        out->weights_sums = 0;
    c->sums_slot = out->weights_sums;
    if (c->sums_slot)
        c->problem.channel.stride[c->sums_slot] = 4;
}

DNL_COLD static void dnl_build_weight_sums(dnl_setup *s, dnl_direct *d)
{
    dnl_convolver *c = &d->base;
    const dnl_conv_problem *p = &c->problem;
    c->sums_offset = c->prepared_bytes;
    c->prepared_bytes += 4 * p->groups * p->outputs + d->checks_weights;
    c->conclude = d->checks_weights ? dnl_conclude_direct : NULL;

    dnl_program program = dnl_raw_store_program(s, DNL_SLOT_DST);
    dnl_dim row = dnl_copy_dim(1, 0, 0), cols = dnl_copy_dim(c->tile.nr, 0, 4);
    dnl_tile tile = {c->tile.format, 1, c->tile.nr, 0, 1, false, false, 0};
    if (dnl_is_int8(tile.format.a))
        tile.format.a = tile.format.b == DNL_S8 ? DNL_U8 : DNL_S8;
    dnl_kernel_desc desc;
    dnl_describe_kernel(&desc, DNL_METHOD_BROADCAST, &row, &cols, &program);
    dnl_describe_patch_product(&desc, &c->patch, &d->terms, &d->panels, &tile);
    desc.layout[DNL_SLOT_A].row = desc.layout[DNL_SLOT_A].col = 0;
    desc.k = d->terms.k * d->terms.count;
    desc.batch = DNL_BATCH_SINGLE;
    dnl_build_full_and_last(s, &desc, p->outputs, d->summing);
}

DNL_COLD static void dnl_build_for_pixels(dnl_setup *s, const dnl_direct *d, dnl_kernel_desc *desc,
                                          int64_t pixels)
{
    dnl_direct_kernels *size = dnl_kernels_for(d, pixels);
    if (size->pixels == pixels)
        return;
    desc->rows = size->pixels = pixels;
    dnl_build_full_and_last(s, desc, d->base.problem.outputs, size->kernels);
}

/* Builds kernels for each number of pixels that a call will bring. */
DNL_COLD static void dnl_build_direct_kernels(dnl_setup *s, dnl_direct *d, dnl_kernel_desc *desc)
{
    const dnl_conv_problem *p = &d->base.problem;
    const dnl_conv_patch *patch = &d->base.patch;
    const dnl_axis *axis = &p->axis[d->outermost];
    const int64_t boxes[] = {patch->planes, patch->rows, patch->width};
    int64_t taps = d->by_taps ? axis->taps : 0;
    /* Beside the whole and the last, each tap can cut two boxes short. */
    d->sizes = (dnl_direct_kernels *)dnl_keep(s, (size_t)(3 + 2 * taps) * sizeof *d->sizes);
    if (!d->sizes)
        return;
    int64_t slice =
        (d->outermost < DNL_X ? patch->width : 1) * (d->outermost < DNL_Y ? patch->rows : 1);
    int64_t box = boxes[d->outermost];
    desc->row_counts = p->dynamic_width ? DNL_ROWS_ANY : DNL_ROWS_EXACT;
    dnl_build_for_pixels(s, d, desc, box * slice);
    if (p->dynamic_width) {
        d->sizes->pixels = 0;
        return;
    }
    dnl_build_for_pixels(s, d, desc,
                         d->outermost == DNL_Z ? dnl_rows_in_last_box(patch, p) * patch->width
                                               : axis->out % box * slice);
    for (int64_t tap = 0; tap < taps; tap++) {
        for (int64_t start = 0; start < axis->out; start += box) {
            dnl_reach outputs =
                dnl_outputs_of_tap(axis, tap, start, dnl_min(box, axis->out - start));
            dnl_build_for_pixels(s, d, desc, (outputs.end - outputs.first) * slice);
        }
    }
}

DNL_COLD static void dnl_build_direct(dnl_setup *s, dnl_direct *d, dnl_output out)
{
    enum { FEWEST_PIXELS_TO_PREFETCH = 12 }; /* with fewer, memory is the limit anyway */
    dnl_convolver *c = &d->base;
    const dnl_conv_problem *p = &c->problem;
    c->name = d->method == DNL_METHOD_TILES         ? "direct on tiles"
              : d->by_taps || d->terms_an_outer_tap ? "direct, trimmed"
                                                    : "direct";
    c->compute = dnl_compute_direct;
    c->prepare = dnl_prepare_direct;
    /* Of the image and the weights, the workers share out the larger, and each reads all of the
     * other. */
    if (c->workers > 1 && c->patch.groups == 1 &&
        dnl_box_count(&c->patch, p) * (double)(c->patch.rows * c->patch.width) < (double)p->outputs)
        c->outputs = dnl_min(
            c->outputs,
            dnl_block_for_count(p->outputs, (int64_t)DNL_TASKS_A_WORKER * c->workers, c->tile.nr));
    dnl_share_rows(c);
    dnl_build_weight_panels(s, &d->panels, p, &d->terms, &c->tile);
    d->pairs = dnl_list_terms(s, &d->terms, false, d->panels.term_bytes);
    c->parts = p->groups * d->panels.panels;
    c->prepared_bytes = c->parts * d->panels.panel_bytes;
    d->far_weights =
        c->patch.planes * c->patch.rows * c->patch.width >= FEWEST_PIXELS_TO_PREFETCH &&
        (c->outputs < p->outputs || d->terms_a_call < d->terms.count) &&
        d->panels.panels * d->panels.panel_bytes > s->backend->cpu->l2_bytes / 2;
    if (out.sum_type == DNL_S32)
        dnl_take_zero_point(c, &out);
    if (c->sums_slot || d->checks_weights)
        dnl_build_weight_sums(s, d);

    int64_t box_rows = c->patch.planes * c->patch.rows;
    dnl_dim pixels, channels;
    dnl_finished_row_dims(c, 0, 0, &pixels, &channels);
    if (d->sums_pixel) {
        dnl_build_finisher(s, c, &out, d->sums_pixel, 4);
        /* A group's partial sums are read as whole vectors, so the last may pass the end. */
        c->scratch_bytes =
            dnl_max(c->patch.width * d->sums_pixel, box_rows * d->sums_row) + DNL_CACHE_LINE;
        pixels = dnl_copy_dim(pixels.size * (c->patch.seamless ? box_rows : 1), 0, d->sums_pixel);
        channels = dnl_copy_dim(0, 0, 4);
    }
    channels.size = c->outputs;
    dnl_program program;
    dnl_kernel_desc desc;
    dnl_describe_kernel(&desc, d->method, &pixels, &channels, &program);
    if (d->sums_pixel)
        program = dnl_raw_store_program(s, DNL_SLOT_DST);
    else
        dnl_use_output(s, &desc, &c->tile, out, &program);
    dnl_describe_patch_product(&desc, &c->patch, &d->terms, &d->panels, &c->tile);
    desc.prefetch_rate =
        dnl_row_prefetch_rate(s->backend->cpu, c) +
        (d->far_weights ? dnl_type_size(c->tile.format.b) / (double)(box_rows * c->patch.width)
                        : 0);
    dnl_layout partial = {d->sums_pixel, 4, true};
    desc.layout[DNL_SLOT_PARTIAL] = partial;
    desc.resumes = d->terms_a_call < d->terms.count;
    desc.output_is_near = d->sums_pixel || c->far_images;
    d->patch_piece = d->outermost == DNL_Y ? c->patch.plane : c->patch.output[DNL_Y];
    d->sums_piece = d->sums_row * (d->outermost == DNL_Y ? c->patch.rows : 1);
    dnl_build_direct_kernels(s, d, &desc);
    dnl_add_convolver(s, c);
}

#endif

/* ================================================================================================
 * src/ops/conv/thin.h
 * ============================================================================================= */

/* Direct convolution with pixels in the lanes, for too few output channels to fill them. The
 * weights are A, a row for each output channel, and the rows of a planar patch are B. */
#ifndef DNL_OPS_CONV_THIN_H
#define DNL_OPS_CONV_THIN_H

typedef struct dnl_thin {
    dnl_convolver base;
    dnl_terms terms;
    const dnl_pair *pairs;
    const dnl_mapper *copy;
    int64_t output_bytes;  /* of one output channel's weights */
    int64_t sums_channel;  /* 0 if the kernels write dst themselves */
    dnl_kernel kernels[2]; /* [the last columns of the image] */
} dnl_thin;

static void dnl_compute_thin(const dnl_convolver *c, dnl_conv_block *block)
{
    const dnl_thin *t = (const dnl_thin *)c;
    const dnl_conv_problem *p = &c->problem;
    const dnl_box *box = &block->box;
    dnl_region ahead[DNL_MOST_REGIONS];
    dnl_call call;
    call.rows = p->outputs;
    call.count = t->terms.count;
    call.pairs = t->pairs;
    call.ahead = ahead;
    for (int64_t row = 0; row < box->rows; row++) {
        for (int64_t group = 0; group < box->groups; group++) {
            char *pixels = (char *)block->patch + row * c->patch.output[DNL_Y] +
                           group * p->inputs * c->patch.channel;
            call.slot[DNL_SLOT_A] =
                (char *)block->weights + (box->group + group) * p->outputs * t->output_bytes;
            call.slot[DNL_SLOT_B] = pixels;
            if (t->sums_channel)
                call.slot[DNL_SLOT_DST] = block->scratch + group * p->outputs * t->sums_channel;
            else
                dnl_aim_at_output(c, block, row, group * p->outputs, &call);
            dnl_look_ahead_from_row(block, row, group, ahead);
            if (!p->dynamic_width)
                dnl_call_kernel(&t->kernels[box->width < c->patch.width], &call);
            /* A width that varies goes into the sums a whole tile at a time. */
            for (int64_t x = 0; p->dynamic_width && x < box->width; x += c->tile.nr) {
                dnl_call_kernel(&t->kernels[c->patch.width - x < c->tile.nr], &call);
                call.slot[DNL_SLOT_B] += 4 * (int64_t)c->tile.nr;
                call.slot[DNL_SLOT_DST] += 4 * (int64_t)c->tile.nr;
                ahead[0].rows = 0;
            }
        }
        if (t->sums_channel)
            dnl_finish_rows(c, block, row, 1, block->scratch, 0);
    }
}

static void dnl_prepare_thin(const dnl_convolver *c, const char *weights, char *prepared,
                             int64_t part)
{
    (void)part;
    dnl_copy_weights(((const dnl_thin *)c)->copy, weights, prepared);
}

DNL_COLD static bool dnl_plan_thin(const dnl_setup *s, const dnl_conv_problem *p, dnl_thin *t)
{
    enum { WIDEST = 512 };
    const double call = 45,
                 misaligned = 1.15; /* most taps straddle two cache lines with each load */
    int lanes = s->backend->lanes;
    int64_t depth = p->inputs * dnl_conv_taps(p);
    if (dnl_is_integer(p->src_type) || depth == 0 ||
        4 * depth * p->outputs > s->backend->cpu->l2_bytes / 4)
        return false;
    DNL_CLEAR(*t);
    dnl_convolver *c = &t->base;
    dnl_conv_patch *patch = &c->patch;
    c->problem = *p;
    c->outputs = p->outputs;
    patch->type = DNL_F32;
    patch->planar = true;
    patch->groups = dnl_groups_in_box(p, lanes / 2);
    patch->channels = patch->groups * p->inputs;
    /* A run may be far shorter than its maximum, but clears a whole patch. */
    dnl_size_patch(s->backend->cpu, p, p->dynamic_width ? WIDEST / 4 : WIDEST, 4 * (int64_t)lanes,
                   patch);
    t->terms = dnl_order_terms(patch, p, p->inputs);

    /* It is asked about one row of the kernel, since that much of B is used from L1. */
    dnl_product product = dnl_product_of(DNL_METHOD_BROADCAST, DNL_F32, DNL_F32, p->outputs,
                                         patch->width, dnl_min(depth, 16));
    s->backend->tile(s->backend, &product, &c->tile);
    int dst_size = dnl_type_size(p->dst_type);
    bool writes_dst = p->pixel[DNL_X].stride[DNL_SLOT_DST] == dst_size && !p->dynamic_width;
    t->sums_channel = writes_dst ? 0 : dnl_odd_lines(4 * patch->width);

    double boxes = dnl_box_count(patch, p), rows = boxes * (double)(patch->rows * patch->groups);
    c->cycles = boxes * dnl_cycles_a_box +
                rows * (c->tile.cycles * (double)depth / (double)product.k *
                            (p->axis[DNL_X].taps > 1 ? misaligned : 1) +
                        call) +
                boxes * dnl_patch_cycles(s->backend, patch, p) +
                (writes_dst ? 0 : dnl_finishing_cycles(s, c, 4, t->sums_channel));
    return true;
}

DNL_COLD static void dnl_build_thin(dnl_setup *s, dnl_thin *t, dnl_output out)
{
    dnl_convolver *c = &t->base;
    const dnl_conv_problem *p = &c->problem;
    const dnl_terms *terms = &t->terms;
    c->name = "direct on pixels";
    c->compute = dnl_compute_thin;
    c->prepare = dnl_prepare_thin;
    dnl_share_rows(c);
    t->pairs = dnl_list_terms(s, terms, true, 4 * terms->k);
    t->output_bytes = 4 * terms->k * terms->count;
    const int64_t strides[] = {4 * terms->packed[DNL_Z], 4 * terms->packed[DNL_Y],
                               4 * terms->packed[DNL_X], 4 * terms->packed[DNL_INPUTS],
                               t->output_bytes,          p->outputs * t->output_bytes};
    t->copy = dnl_build_weight_copy(s, p, strides);
    c->parts = 1;
    c->prepared_bytes = p->groups * p->outputs * t->output_bytes;

    dnl_dim pixels, channels;
    dnl_finished_row_dims(c, 0, 0, &pixels, &channels);
    if (t->sums_channel) {
        dnl_build_finisher(s, c, &out, 4, t->sums_channel);
        c->scratch_bytes = channels.size * t->sums_channel;
        pixels = dnl_copy_dim(p->dynamic_width ? c->tile.nr : pixels.size, 0, 4);
        channels = dnl_copy_dim(0, 0, t->sums_channel);
    }
    channels.size = p->outputs;
    dnl_program program;
    dnl_kernel_desc desc;
    dnl_describe_kernel(&desc, DNL_METHOD_BROADCAST, &channels, &pixels, &program);
    if (t->sums_channel)
        program = dnl_raw_store_program(s, DNL_SLOT_DST);
    else
        dnl_use_output(s, &desc, &c->tile, out, &program);
    dnl_layout a = {t->output_bytes, 4, false}, b = {terms->k_stride, 4, true};
    dnl_use_tile(&desc, &c->tile);
    desc.layout[DNL_SLOT_A] = a;
    desc.layout[DNL_SLOT_B] = b;
    desc.layout[DNL_SLOT_DST].padded = t->sums_channel != 0;
    desc.b_panel = 4 * (int64_t)c->tile.nr;
    desc.k = terms->k;
    desc.batch = DNL_BATCH_LIST;
    desc.row_counts = DNL_ROWS_EXACT;
    desc.prefetch_rate = dnl_row_prefetch_rate(s->backend->cpu, c);
    desc.output_is_near = true;
    dnl_build_full_and_last(s, &desc, p->dynamic_width ? c->patch.width : p->axis[DNL_X].out,
                            t->kernels);
    dnl_add_convolver(s, c);
}

#endif

/* ================================================================================================
 * src/ops/conv/depthwise.h
 * ============================================================================================= */

/* Depthwise convolution. Each channel is its own sum, so with channels in the lanes it is
 * elementwise math, and the kernel is a lane program: it makes a run of neighbouring pixels at
 * once, loading each input and each weight once for them all.
 *
 * It does so little with each input that a copy into a patch would double its time. So a
 * channels-last image is read in place, except for the rows whose taps reach padding above, below,
 * before or behind. */
#ifndef DNL_OPS_CONV_DEPTHWISE_H
#define DNL_OPS_CONV_DEPTHWISE_H

enum { DNL_MAX_RUN = 16, DNL_MAX_ROW_TAPS = 16, DNL_MAX_SEGMENTS = 5 };
enum { DNL_WIDEST_DEPTHWISE_BOX = 256 }; /* unless it is a row of a channels-last image */

/* Runs along a row that one kernel makes. */
typedef struct dnl_segment {
    int64_t first, run, runs;
    dnl_kernel kernels[2]; /* [the last channels] */
} dnl_segment;

/* Where a row's inputs are: in the patch, or in src. */
typedef struct dnl_row_source {
    int64_t tap[DNL_AXES], output; /* bytes */
    bool in_place;
    int count;
    dnl_segment segments[DNL_MAX_SEGMENTS];
} dnl_row_source;

typedef struct dnl_depthwise {
    dnl_convolver base;
    const dnl_mapper *copy;
    int64_t run;
    int chains;         /* a short run has two sums for each pixel, for alternate rows of taps */
    bool prefetches;    /* the row of src that the next row of outputs adds */
    bool writes_dst;    /* its own kernels run the epilogue */
    int64_t tap_bytes;  /* the weights are [tap][channel] */
    int64_t sums_pixel; /* 0 if the kernels write dst themselves */
    dnl_row_source patch, image;
} dnl_depthwise;

static inline bool dnl_is_depthwise(const dnl_conv_problem *p)
{
    return p->groups > 1 && p->inputs == 1 && p->outputs == 1;
}

/* ---- Running --------------------------------------------------------------------------------- */

/* The pixels just below the windows that start at `inputs`. */
static inline dnl_region dnl_next_inputs(const dnl_conv_problem *p, const char *inputs,
                                         int64_t pixels, int64_t channels)
{
    const dnl_axis *y = &p->axis[DNL_Y];
    dnl_view view = dnl_view_of(p->src_type, p->axis[DNL_X].src_stride, p->src_channel);
    return dnl_region_in(&view, inputs + dnl_patch_extent(y, false, 1) * y->src_stride, pixels,
                         channels);
}

/* Makes one row of a box, from the inputs of its first pixel. */
static void dnl_run_segments(const dnl_depthwise *d, const dnl_row_source *source,
                             const dnl_conv_block *block, int64_t row, const char *inputs)
{
    const dnl_convolver *c = &d->base;
    const dnl_box *box = &block->box;
    dnl_region ahead[2];
    ahead[1].rows = 0;
    dnl_call call;
    call.ahead = ahead;
    call.slot[DNL_SLOT_B] = (char *)block->weights + 4 * box->group;
    call.slot[DNL_SLOT_PARTIAL] = NULL;
    dnl_aim_at_output(c, block, row, 0, &call);
    /* From the patch into the sums, a row's last run may overhang. */
    bool overhangs = d->sums_pixel && !source->in_place;
    int64_t width = overhangs ? dnl_round_up(box->width, d->run) : box->width;
    for (int64_t i = 0, x = 0; x < width; i++) {
        const dnl_segment *part = &source->segments[i];
        call.rows = part->runs * part->run <= width - x ? part->runs : (width - x) / part->run;
        call.slot[DNL_SLOT_A] = (char *)inputs + x * source->output;
        if (d->sums_pixel)
            call.slot[DNL_SLOT_DST] =
                block->scratch + ((c->rows_run_on ? row * box->width : 0) + x) * d->sums_pixel;
        if (d->prefetches && source->in_place)
            ahead[0] = dnl_next_inputs(&c->problem, call.slot[DNL_SLOT_A], call.rows * part->run,
                                       box->groups);
        if (call.rows > 0)
            dnl_call_kernel(&part->kernels[box->groups < c->patch.groups && !overhangs], &call);
        x += call.rows * part->run;
        if (x < width && !d->sums_pixel)
            dnl_move_along(call.slot, c->problem.route.slots, &c->problem.pixel[DNL_X],
                           call.rows * part->run);
    }
    int64_t first = c->rows_run_on ? 0 : row;
    if (d->sums_pixel && (!c->rows_run_on || row + 1 == box->rows))
        dnl_finish_rows(c, block, first, row + 1 - first, block->scratch, 0);
}

static void dnl_compute_depthwise(const dnl_convolver *c, dnl_conv_block *block)
{
    const dnl_depthwise *d = (const dnl_depthwise *)c;
    const dnl_axis *z = &c->problem.axis[DNL_Z], *y = &c->problem.axis[DNL_Y];
    for (int64_t row = 0; row < block->box.rows; row++) {
        if (row >= block->first_staged && row < block->end_staged)
            dnl_run_segments(d, &d->patch, block, row,
                             block->patch + (row - block->first_staged) * c->patch.output[DNL_Y]);
        else
            dnl_run_segments(d, &d->image, block, row,
                             block->image + block->box.x * d->image.output +
                                 (block->box.z * z->stride - z->pad) * z->src_stride +
                                 ((block->box.y + row) * y->stride - y->pad) * y->src_stride);
    }
}

static void dnl_prepare_depthwise(const dnl_convolver *c, const char *weights, char *prepared,
                                  int64_t part)
{
    (void)part;
    memset(prepared, 0, (size_t)c->prepared_bytes);
    dnl_copy_weights(((const dnl_depthwise *)c)->copy, weights, prepared);
}

/* ---- The program ----------------------------------------------------------------------------- */

typedef struct dnl_run_writer {
    dnl_program program;
    const dnl_depthwise *d;
    const dnl_row_source *source;
    const dnl_segment *segment;
    dnl_value zero_point; /* of an image that is read in place */
    dnl_value sums[DNL_MAX_RUN];
} dnl_run_writer;

/* The input of one pixel and tap, in the row at `offset`. In place, it may be padding. */
static dnl_value dnl_load_input(dnl_run_writer *w, int64_t offset, int64_t pixel, int64_t tap)
{
    const dnl_axis *x = &w->d->base.problem.axis[DNL_X];
    int64_t column = (w->segment->first + pixel) * x->stride + tap * x->dilation - x->pad;
    if (w->source->in_place && w->d->base.patch.width == x->out && (column < 0 || column >= x->in))
        return dnl_lane_float(&w->program, 0);
    dnl_place place = {DNL_SLOT_A, w->source->in_place ? w->d->base.problem.src_type : DNL_F32,
                       offset + pixel * w->source->output + tap * w->source->tap[DNL_X]};
    place.offset -= w->source->in_place ? x->pad * x->src_stride : 0;
    dnl_value input = dnl_lane_load(&w->program, place);
    if (w->zero_point != DNL_NO_VALUE)
        input = dnl_lane_binary(&w->program, DNL_LANE_ISUB, input, w->zero_point);
    return dnl_lane_widen(&w->program, place.type, input);
}

/* Adds one row of taps to the sums, input by input. */
DNL_COLD static void dnl_write_tap_row(dnl_run_writer *w, int64_t first_tap, int64_t offset,
                                       dnl_value *sums)
{
    int64_t taps = w->d->base.problem.axis[DNL_X].taps, uses = w->segment->run * taps;
    int64_t output = w->source->output, step = w->source->tap[DNL_X];
    dnl_value weights[DNL_MAX_ROW_TAPS];
    bool done[DNL_MAX_RUN * DNL_MAX_ROW_TAPS] = {false};
    for (int64_t tap = 0; tap < taps; tap++) {
        dnl_place place = {DNL_SLOT_B, DNL_F32, (first_tap + tap) * w->d->tap_bytes};
        weights[tap] = dnl_lane_load(&w->program, place);
    }
    for (int64_t i = 0; i < uses; i++) {
        if (done[i])
            continue;
        dnl_value input = dnl_load_input(w, offset, i / taps, i % taps);
        for (int64_t j = i; j < uses; j++) {
            if ((j / taps - i / taps) * output + (j % taps - i % taps) * step != 0)
                continue;
            dnl_value *sum = &sums[j / taps], weight = weights[j % taps];
            *sum = *sum == DNL_NO_VALUE ? dnl_lane_mul(&w->program, weight, input)
                                        : dnl_lane_fma(&w->program, weight, input, *sum);
            done[j] = true;
        }
    }
}

DNL_COLD static void dnl_write_run(dnl_run_writer *w, dnl_output out)
{
    const dnl_axis *axis = w->d->base.problem.axis;
    for (int i = 0; i < DNL_MAX_RUN; i++)
        w->sums[i] = DNL_NO_VALUE;
    if (w->source->in_place && w->d->base.patch.zero_point)
        w->zero_point = dnl_load_operand(&w->program, &out, w->d->base.patch.zero_point);
    int64_t height = axis[DNL_Y].taps;
    for (int64_t row = 0; row < axis[DNL_Z].taps * height; row++)
        dnl_write_tap_row(w, row * axis[DNL_X].taps,
                          row / height * w->source->tap[DNL_Z] +
                              row % height * w->source->tap[DNL_Y],
                          w->sums + row % w->d->chains * w->d->run);
    /* Sums of 8-bit products are exact in f32, for as many taps as are allowed. */
    for (out.step = 0; out.step < w->segment->run; out.step++) {
        dnl_value sum = w->sums[out.step];
        if (w->d->chains > 1)
            sum = dnl_lane_add(&w->program, sum, w->sums[w->d->run + out.step]);
        dnl_write_output(&w->program, &out,
                         out.sum_type == DNL_S32 ? dnl_lane_unary(&w->program, DNL_LANE_TO_INT, sum)
                                                 : sum);
    }
}

#endif

/* ================================================================================================
 * src/ops/conv/depthwise_plan.h
 * ============================================================================================= */

/* Chooses a depthwise convolution's runs and boxes, and builds their kernels. */
#ifndef DNL_OPS_CONV_DEPTHWISE_PLAN_H
#define DNL_OPS_CONV_DEPTHWISE_PLAN_H

/* ---- Planning -------------------------------------------------------------------------------- */

/* The longest run whose program fits, with an epilogue of so many steps and values. */
DNL_COLD static int64_t dnl_longest_run(const dnl_backend *backend, const dnl_conv_problem *p,
                                        int steps, int values)
{
    const dnl_axis *x = &p->axis[DNL_X];
    int64_t taps = dnl_conv_taps(p), input_steps = p->src_type == DNL_F32 ? 1 : 3;
    int64_t run =
        dnl_min(DNL_MAX_RUN,
                backend->live_values - dnl_max(x->taps + 1 + dnl_is_integer(p->src_type), values));
    for (; run > 0; run--) {
        int64_t inputs = taps / x->taps * dnl_min(run * x->taps, dnl_patch_extent(x, false, run));
        if (1 + taps + run * (taps + steps + 1) + inputs * input_steps <= DNL_MAX_STEPS)
            break;
    }
    return run;
}

/* It is then prefetched, and short runs read a channels-last image more nearly in order. */
static bool dnl_waits_for_memory(const dnl_conv_problem *p, int lanes)
{
    const double far_bytes = 12 << 20;
    double pixels = (double)(p->batch.size * p->axis[DNL_Y].in * p->axis[DNL_X].in);
    return pixels * (double)(p->groups * p->src_channel) > far_bytes && p->groups > lanes &&
           dnl_conv_taps(p) <= 9 && p->axis[DNL_X].stride * p->axis[DNL_Y].stride == 1 &&
           p->axis[DNL_Y].out > 1;
}

/* The channels in a box. A channels-last image is read fastest in whole pixels, so long as their
 * weights stay in L1, and in whole rows, so long as the patch can hold those. Any other goes a
 * cache line of channels at a time, or more if their planes fit in L1. */
DNL_COLD static int64_t dnl_depthwise_channels(const dnl_cpu *cpu, const dnl_conv_problem *p,
                                               bool channels_last)
{
    enum { LINE = DNL_CACHE_LINE / 4, MOST_PLANES = 128, PIECE = 64 /* of a long signal */ };
    const dnl_axis *x = &p->axis[DNL_X], *y = &p->axis[DNL_Y];
    int64_t taps = dnl_conv_taps(p),
            row = 4 * dnl_patch_extent(x, false,
                                       y->out > 1 || x->out <= DNL_WIDEST_DEPTHWISE_BOX ||
                                               !channels_last
                                           ? x->out
                                           : (int64_t)PIECE);
    int64_t most = channels_last
                       ? dnl_min(cpu->l1_bytes / (taps > 9 ? 2 : 6) / (4 * taps),
                                 cpu->l2_bytes / 9 / row / (taps / x->taps))
                       : dnl_min(cpu->l1_bytes / row / dnl_patch_extent(y, false, y->out) /
                                     p->axis[DNL_Z].taps,
                                 MOST_PLANES);
    return dnl_even_block(p->groups, dnl_max(most, LINE), LINE);
}

DNL_COLD static bool dnl_plan_depthwise(dnl_setup *s, const dnl_conv_problem *p,
                                        const dnl_output *out, dnl_depthwise *d)
{
    enum { MOST_TAPS = 256, LONGEST_EPILOGUE = 24, SHORT_RUN = 4 };
    enum {
        LATENCY_HIDDEN = 8,
        MANY_TAPS = 25
    }; /* with fewer taps, the next run overlaps this one */
    int lanes = s->backend->lanes;
    int64_t taps = dnl_conv_taps(p);
    if (!dnl_is_depthwise(p) || taps > MOST_TAPS || p->axis[DNL_X].taps > DNL_MAX_ROW_TAPS)
        return false;
    DNL_CLEAR(*d);
    dnl_program epilogue = dnl_output_program(s, out);
    int64_t longest =
        epilogue.count > LONGEST_EPILOGUE
            ? 0
            : dnl_longest_run(s->backend, p, epilogue.count, dnl_most_live(&epilogue) + 1);
    d->writes_dst = longest > 0 && p->channel.stride[DNL_SLOT_DST] == dnl_type_size(p->dst_type) &&
                    !p->dynamic_width;
    longest = d->writes_dst ? longest : dnl_longest_run(s->backend, p, 1, 1);
    if (longest < 1)
        return false;

    dnl_convolver *c = &d->base;
    dnl_conv_patch *patch = &c->patch;
    c->problem = *p;
    c->outputs = 1;
    bool channels_last = p->src_channel == dnl_type_size(p->src_type);
    d->prefetches = channels_last && dnl_waits_for_memory(p, lanes);
    if (d->prefetches)
        longest = dnl_min(longest, SHORT_RUN);
    d->run = dnl_even_block(p->axis[DNL_X].out, longest, 1);
    d->chains = d->run < LATENCY_HIDDEN && taps > MANY_TAPS && taps > p->axis[DNL_X].taps &&
                        2 * d->run + p->axis[DNL_X].taps + 2 <= s->backend->live_values
                    ? 2
                    : 1;
    patch->type = DNL_F32;
    /* Rows that are prefetched, or far apart, are read in place and in whole pixels even if a patch
     * of them would be large. Only the image's edges need one. */
    dnl_cpu cpu = *s->backend->cpu;
    if (d->prefetches || (channels_last && p->axis[DNL_Y].dilation > 1))
        cpu.l2_bytes *= 4;
    patch->groups = dnl_depthwise_channels(&cpu, p, channels_last);
    patch->channels = dnl_round_up(patch->groups, lanes);
    dnl_size_patch(&cpu, p,
                   channels_last && p->axis[DNL_Y].out > 1 ? p->axis[DNL_X].out + d->run
                                                           : DNL_WIDEST_DEPTHWISE_BOX + d->run,
                   d->run, patch);
    d->sums_pixel = dnl_odd_lines(4 * patch->channels);
    if (!d->writes_dst)
        dnl_try_joining_rows(s->backend, c, d->sums_pixel, false);
    c->tile.mr = (int)d->run;
    c->tile.nr = lanes;

    double copied = channels_last ? 0.3 : 1; /* roughly, if the rest is read in place */
    double vectors = (double)(patch->rows * patch->width * patch->channels) / lanes;
    c->cycles = dnl_box_count(patch, p) * (vectors * (0.6 * (double)taps + 1) +
                                           copied * dnl_patch_cycles(s->backend, patch, p)) +
                (d->writes_dst ? 0 : dnl_finishing_cycles(s, c, d->sums_pixel, 4));
    return true;
}

static void dnl_add_segment(dnl_row_source *source, int64_t first, int64_t run, int64_t runs)
{
    if (run > 0 && runs > 0 && source->count++ < DNL_MAX_SEGMENTS) {
        source->segments[source->count - 1].first = first;
        source->segments[source->count - 1].run = run;
        source->segments[source->count - 1].runs = runs;
    }
}

/* Each run that meets the padding is a segment of its own. Returns false if the image must be
 * copied. */
DNL_COLD static bool dnl_plan_in_place(const dnl_depthwise *d, dnl_row_source *image)
{
    const dnl_conv_problem *p = &d->base.problem;
    const dnl_axis *x = &p->axis[DNL_X], *z = &p->axis[DNL_Z];
    if (dnl_is_fp8(p->src_type) || p->src_channel != dnl_type_size(p->src_type) ||
        p->dynamic_width || x->src_stride <= 0 || z->dilation > z->in || x->stride > x->in ||
        x->dilation > x->in || x->pad > x->in || p->axis[DNL_Y].dilation > p->axis[DNL_Y].in)
        return false;
    image->in_place = true;
    image->output = x->stride * x->src_stride;
    for (int i = 0; i < DNL_AXES; i++)
        image->tap[i] = p->axis[i].dilation * p->axis[i].src_stride;
    if (d->base.patch.width < x->out) { /* then a box that meets padding is copied */
        dnl_add_segment(image, 0, d->run, d->base.patch.width / d->run);
        dnl_add_segment(image, 0, x->out % d->run, 1);
        return true;
    }
    for (int64_t first = 0, runs; first < x->out; first += runs * d->run) {
        int64_t start = first * x->stride - x->pad,
                room = x->in - start - dnl_patch_extent(x, false, d->run);
        runs =
            start < 0 || room < 0
                ? 1
                : dnl_max(dnl_min(room / (d->run * x->stride) + 1, (x->out - first) / d->run), 1);
        dnl_add_segment(image, first, dnl_min(d->run, x->out - first), runs);
    }
    return image->count <= DNL_MAX_SEGMENTS;
}

/* ---- Building -------------------------------------------------------------------------------- */

/* `pixels` and `channels` have the strides of where `out` goes. */
DNL_COLD static void dnl_build_segments(dnl_setup *s, dnl_depthwise *d, dnl_row_source *source,
                                        dnl_output out, const dnl_dim *pixels, dnl_dim channels)
{
    dnl_dim runs = *pixels;
    out.along = pixels;
    runs.stride[DNL_SLOT_A] = source->output;
    for (int slot = 0; slot < DNL_MAX_SLOTS; slot++)
        runs.stride[slot] *= d->run;
    channels.stride[DNL_SLOT_A] = source->in_place ? d->base.problem.src_channel : 4;
    channels.stride[DNL_SLOT_B] = 4;

    for (dnl_segment *part = source->segments; part < source->segments + source->count; part++) {
        dnl_run_writer writer = {dnl_new_program(s), d, source, part, DNL_NO_VALUE, {0}};
        dnl_write_run(&writer, out);
        runs.size = part->runs;
        dnl_kernel_desc desc;
        dnl_describe_kernel(&desc, DNL_METHOD_MAP, &runs, &channels, &writer.program);
        desc.layout[DNL_SLOT_A].padded = !source->in_place;
        desc.layout[DNL_SLOT_B].padded = desc.output_is_near = true;
        if (source->in_place && d->prefetches)
            desc.prefetch_rate = (double)(part->run * d->base.problem.src_channel);
        desc.cols =
            d->sums_pixel && !source->in_place ? d->base.patch.channels : d->base.patch.groups;
        dnl_build_full_and_last(
            s, &desc, d->sums_pixel && !source->in_place ? desc.cols : d->base.problem.groups,
            part->kernels);
    }
}

DNL_COLD static void dnl_build_depthwise_kernels(dnl_setup *s, dnl_depthwise *d, dnl_output out)
{
    dnl_convolver *c = &d->base;
    const dnl_conv_problem *p = &c->problem;
    dnl_conv_patch *patch = &c->patch;
    const dnl_output finishing = out;
    dnl_dim pixels, channels;
    dnl_finished_row_dims(c, 0, 4, &pixels, &channels);
    if (d->writes_dst) {
        d->sums_pixel = 0;
    } else {

        c->scratch_bytes =
            ((c->rows_run_on ? patch->rows : 1) * patch->width + d->run) * d->sums_pixel;
        out = dnl_plain_output(s, out.sum_type, out.sum_type);
        pixels = dnl_copy_dim(patch->width, 0, d->sums_pixel);
        channels = dnl_copy_dim(patch->channels, 0, 4);
    }

    /* No box may have both edges, and a tiny image is not worth two boxes. */
    enum { TINY = 16 };
    const dnl_axis *y = &p->axis[DNL_Y];
    bool has_edges = dnl_meets_padding(y, y->in, 0, y->out);
    c->reads_inner_rows =
        (!has_edges || y->out * p->axis[DNL_X].out > TINY) && dnl_plan_in_place(d, &d->image);
    if (c->reads_inner_rows) {
        patch->rows = dnl_min(patch->rows, dnl_div_up(y->out, 1 + has_edges));
        dnl_build_segments(s, d, &d->image, out, &pixels, channels);
    }
    if (d->sums_pixel)
        dnl_build_finisher(s, c, &finishing, d->sums_pixel, 4);
    dnl_lay_out_patch(patch, p, 1);
    /* Room for an overhanging run. */
    patch->bytes += d->run * patch->output[DNL_X];
    memcpy(d->patch.tap, patch->tap, sizeof patch->tap);
    d->patch.output = patch->output[DNL_X];
    dnl_add_segment(&d->patch, 0, d->run, dnl_div_up(patch->width, d->run));
    dnl_add_segment(&d->patch, 0, d->sums_pixel ? 0 : p->axis[DNL_X].out % d->run, 1);
    dnl_build_segments(s, d, &d->patch, out, &pixels, channels);
}

DNL_COLD static void dnl_build_depthwise(dnl_setup *s, dnl_depthwise *d, dnl_output out)
{
    dnl_convolver *c = &d->base;
    const dnl_conv_problem *p = &c->problem;
    dnl_conv_patch *patch = &c->patch;
    c->name = "depthwise";
    c->compute = dnl_compute_depthwise;
    c->prepare = dnl_prepare_depthwise;
    dnl_share_rows(c);
    patch->zero_point = out.src_zero;
    out.src_zero = out.weights_sums = 0;

    d->tap_bytes = 4 * (dnl_round_up(p->groups, patch->groups) + patch->channels - patch->groups);
    const int64_t row = p->axis[DNL_X].taps * d->tap_bytes;
    const int64_t strides[] = {p->axis[DNL_Y].taps * row, row, d->tap_bytes, 0, 0, 4};
    d->copy = dnl_build_weight_copy(s, p, strides);
    c->parts = 1;
    c->prepared_bytes = dnl_conv_taps(p) * d->tap_bytes;
    dnl_build_depthwise_kernels(s, d, out);
    dnl_add_convolver(s, c);
}

#endif

/* ================================================================================================
 * src/ops/conv/transforms.h
 * ============================================================================================= */

/* Winograd's minimal filtering along one axis, as lane programs.
 *
 * m outputs of a filter with r taps take m + r - 1 multiplications instead of m * r. The filter is
 * seen as a polynomial and evaluated at that many points, the inputs go through a matching
 * transform, the two are multiplied point by point, and a third transform gives the outputs.
 *
 * The points are 0, one or two pairs +-p, and infinity. A pair's two results share their even and
 * odd halves. The pairs 0.625 and 1.5 have half the rounding error of the usual 1 and 2. */
#ifndef DNL_OPS_CONV_TRANSFORMS_H
#define DNL_OPS_CONV_TRANSFORMS_H

enum { DNL_MAX_POINTS = 6 };

/* With one point, it is no transform at all. */
typedef struct dnl_filter {
    int points, taps, outputs;
    /* A kernel of `all_taps` may be too long for the points. It is then a sum of several chunks,
     * and the last of them starts early, so that it ends with the kernel. */
    int chunks, all_taps;
    /* A dilated kernel is a plain one on each lattice of pixels this far apart. */
    int64_t dilation;
} dnl_filter;

/* The outputs that one tile of each lattice make between them. */
static inline int64_t dnl_tile_span(const dnl_filter *f)
{
    return f->outputs * f->dilation;
}

static inline int dnl_first_tap(const dnl_filter *f, int chunk)
{
    return (int)dnl_min((int64_t)chunk * f->taps, f->all_taps - f->taps);
}

static inline int dnl_point_pairs(const dnl_filter *f)
{
    return f->points == 1 ? 0 : f->points / 2 - 1;
}

static float dnl_pair_point(const dnl_filter *f, int pair)
{
    return f->points == 4 ? 1.0f : pair == 0 ? 0.625f : 1.5f;
}

/* sum + x * factor, where `sum` may be DNL_NO_VALUE. */
static dnl_value dnl_add_scaled(dnl_program *p, dnl_value sum, dnl_value x, float factor)
{
    if (sum == DNL_NO_VALUE)
        return factor == 1 ? x : dnl_lane_mul(p, x, dnl_lane_float(p, factor));
    if (factor == 1 || factor == -1)
        return factor == 1 ? dnl_lane_add(p, sum, x) : dnl_lane_sub(p, sum, x);
    return dnl_lane_fma(p, x, dnl_lane_float(p, factor), sum);
}

/* Each point takes the inputs as weighted by the polynomial whose roots are the other finite
 * points. */
static void dnl_transform_inputs(dnl_program *p, const dnl_filter *f, dnl_series from,
                                 dnl_series to)
{
    dnl_value d[DNL_MAX_POINTS];
    for (int i = 0; i < f->points; i++)
        d[i] = dnl_load_item(p, from, i);
    if (f->points == 1) {
        dnl_store_item(p, to, 0, d[0]);
        return;
    }
    int pairs = dnl_point_pairs(f), last = f->points - 1;
    float squares[2] = {dnl_pair_point(f, 0) * dnl_pair_point(f, 0),
                        dnl_pair_point(f, 1) * dnl_pair_point(f, 1)};
    for (int end = 0; end < 2; end++) { /* 0, and infinity */
        dnl_value x =
            dnl_add_scaled(p, d[end + last - 1], d[end], pairs == 1 ? -1 : squares[0] * squares[1]);
        dnl_store_item(p, to, end * last,
                       pairs == 1 ? x : dnl_add_scaled(p, x, d[end + 2], -squares[0] - squares[1]));
    }
    for (int pair = 0; pair < pairs; pair++) {
        dnl_value even = pairs == 1 ? d[2] : dnl_add_scaled(p, d[4], d[2], -squares[!pair]);
        dnl_value odd = pairs == 1 ? d[1] : dnl_add_scaled(p, d[3], d[1], -squares[!pair]);
        dnl_store_item(p, to, 1 + 2 * pair, dnl_add_scaled(p, even, odd, dnl_pair_point(f, pair)));
        dnl_store_item(p, to, 2 + 2 * pair, dnl_add_scaled(p, even, odd, -dnl_pair_point(f, pair)));
    }
}

/* Output i is the sum of each point's product, times the point to the power i. */
DNL_COLD static void dnl_transform_outputs(dnl_program *p, const dnl_filter *f, dnl_series from,
                                           dnl_series to)
{
    dnl_value halves[2][2]; /* [pair][odd] */
    float powers[2] = {1, 1};
    int pairs = dnl_point_pairs(f);
    for (int pair = 0; pair < pairs; pair++) {
        dnl_value plus = dnl_load_item(p, from, 1 + 2 * pair),
                  minus = dnl_load_item(p, from, 2 + 2 * pair);
        halves[pair][0] = dnl_lane_add(p, plus, minus);
        halves[pair][1] = dnl_lane_sub(p, plus, minus);
    }
    for (int i = 0; i < f->outputs; i++) {
        dnl_value y = i == 0                ? dnl_load_item(p, from, 0)
                      : i == f->outputs - 1 ? dnl_load_item(p, from, f->points - 1)
                                            : DNL_NO_VALUE;
        for (int pair = 0; pair < pairs; pair++) {
            y = dnl_add_scaled(p, y, halves[pair][i % 2], powers[pair]);
            powers[pair] *= dnl_pair_point(f, pair);
        }
        dnl_store_item(p, to, i, y);
    }
}

/* The adjoint of that: each point takes the outputs' gradients, times its own powers. */
static void dnl_transform_gradients(dnl_program *p, const dnl_filter *f, dnl_series from,
                                    dnl_series to)
{
    dnl_value d[DNL_MAX_POINTS] = {0};
    for (int i = 0; i < f->outputs; i++)
        d[i] = dnl_load_item(p, from, i);
    dnl_store_item(p, to, 0, d[0]);
    if (f->points > 1)
        dnl_store_item(p, to, f->points - 1, d[f->outputs - 1]);
    for (int pair = 0; pair < dnl_point_pairs(f); pair++) {
        float point = dnl_pair_point(f, pair), power = 1;
        dnl_value halves[2] = {d[0], d[1]}; /* the odd one lacks a factor of the point */
        for (int i = 2; i < f->outputs; i++) {
            power *= i % 2 ? 1 : point * point;
            halves[i % 2] = dnl_add_scaled(p, halves[i % 2], d[i], power);
        }
        dnl_store_item(p, to, 1 + 2 * pair, dnl_add_scaled(p, halves[0], halves[1], point));
        dnl_store_item(p, to, 2 + 2 * pair, dnl_add_scaled(p, halves[0], halves[1], -point));
    }
}

/* What one tap counts for at one point: the point's power, over the product of its distances from
 * the other finite points. */
DNL_COLD static double dnl_tap_factor(const dnl_filter *f, int point, int tap)
{
    if (point == f->points - 1)
        return tap == f->taps - 1;
    double at[DNL_MAX_POINTS] = {0}, factor = 1;
    for (int i = 1; i < f->points - 1; i++)
        at[i] = dnl_pair_point(f, (i - 1) / 2) * (i % 2 ? 1.0 : -1.0);
    for (int i = 0; i < f->points - 1; i++)
        factor /= i == point ? 1 : at[point] - at[i];
    for (int i = 0; i < tap; i++)
        factor *= at[point];
    return factor;
}

/* Transforms the weights along both axes, but for the first `skipped` along x. `from` steps along
 * x, and `to` through the points. */
DNL_COLD static void dnl_transform_weights(dnl_program *p, const dnl_filter *y, const dnl_filter *x,
                                           int skipped, dnl_series from, int64_t from_row,
                                           dnl_series to)
{
    for (int py = 0; py < y->points; py++) {
        dnl_value row[DNL_MAX_POINTS];
        for (int tx = skipped; tx < x->taps; tx++) {
            row[tx] = DNL_NO_VALUE;
            for (int ty = 0; ty < y->taps; ty++) {
                dnl_series taps = {from.slot, ty * from_row, from.step};
                float factor = (float)dnl_tap_factor(y, py, ty);
                if (factor != 0)
                    row[tx] = dnl_add_scaled(p, row[tx], dnl_load_item(p, taps, tx), factor);
            }
        }
        for (int px = 0; px < x->points; px++) {
            dnl_value sum = DNL_NO_VALUE;
            for (int tx = skipped; tx < x->taps; tx++) {
                float factor = (float)dnl_tap_factor(x, px, tx);
                if (factor != 0)
                    sum = dnl_add_scaled(p, sum, row[tx], factor);
            }
            dnl_store_item(p, to, py * x->points + px,
                           sum == DNL_NO_VALUE ? dnl_lane_float(p, 0) : sum);
        }
    }
}

/* The adjoint of that, added to the taps. `from` steps through the points, and `to` along x. */
DNL_COLD static void dnl_add_to_taps(dnl_program *p, const dnl_filter *y, const dnl_filter *x,
                                     dnl_series from, dnl_series to, int64_t to_row)
{
    for (int ty = 0; ty < y->taps; ty++, to.offset += to_row) {
        dnl_value sums[DNL_MAX_POINTS];
        for (int tx = 0; tx < x->taps; tx++)
            sums[tx] = dnl_load_item(p, to, tx);
        for (int px = 0; px < x->points; px++) {
            dnl_value column = DNL_NO_VALUE;
            for (int py = 0; py < y->points; py++) {
                float factor = (float)dnl_tap_factor(y, py, ty);
                if (factor != 0)
                    column = dnl_add_scaled(p, column, dnl_load_item(p, from, py * x->points + px),
                                            factor);
            }
            for (int tx = 0; tx < x->taps; tx++) {
                float factor = (float)dnl_tap_factor(x, px, tx);
                if (factor != 0)
                    sums[tx] = dnl_add_scaled(p, sums[tx], column, factor);
            }
        }
        for (int tx = 0; tx < x->taps; tx++)
            dnl_store_item(p, to, tx, sums[tx]);
    }
}

#endif

/* ================================================================================================
 * src/ops/conv/tiles.h
 * ============================================================================================= */

/* What both uses of Winograd's method share: the choice of tile, and transforms along two axes.
 *
 * Each transform is two passes along one axis, over a row of tiles. They take a few channels at a
 * time, so that what lies between them stays in L1. */
#ifndef DNL_OPS_CONV_TILES_H
#define DNL_OPS_CONV_TILES_H

/* ---- The tile -------------------------------------------------------------------------------- */

/* Down and across. */
static const int dnl_winograd_points[][2] = {{6, 6}, {4, 6}, {6, 4}, {4, 4}, {1, 6}, {6, 1}};

/* With fewer, pixels' sizes vary so much that the guards reject many tiles. */
enum { DNL_FEWEST_WINOGRAD_CHANNELS = 8 };

/* `other` is the type of the factor beside src. */
static bool dnl_suits_winograd(const dnl_conv_problem *p, dnl_type other)
{
    return p->src_type == DNL_F32 && other == DNL_F32 && !p->dynamic_width &&
           p->inputs >= DNL_FEWEST_WINOGRAD_CHANNELS;
}

/* Returns false if the axis cannot have that many points. With one, it is folded instead. */
static bool dnl_filter_for(const dnl_axis *axis, int points, int most_taps, dnl_filter *f)
{
    dnl_filter folded = {1, 1, 1, 1, 1, 1};
    *f = folded;
    if (points == 1)
        return true;
    if (axis->stride != 1 || axis->taps < 2 || axis->taps > most_taps)
        return false;
    f->points = points;
    f->taps = f->all_taps = (int)axis->taps;
    f->dilation = axis->dilation;
    if (f->taps >= points) { /* chunks of 3 taps make 4 outputs, and those of 4 make 3 */
        f->taps = dnl_div_up(f->all_taps, 3) * 3 <= dnl_div_up(f->all_taps, 4) * 4 ? 3 : 4;
        f->chunks = (int)dnl_div_up(f->all_taps, f->taps);
    }
    f->outputs = points - f->taps + 1;
    return true;
}

/* Also gives the patch everything but its size. */
DNL_COLD static bool dnl_choose_filters(const dnl_conv_problem *p, const int points[2],
                                        dnl_filter *y, dnl_filter *x, dnl_conv_patch *patch)
{
    enum { LONGEST_KERNEL = 32, MOST_LATTICES = 64 };
    patch->type = DNL_F32;
    patch->groups = 1;
    patch->channels = p->inputs;
    patch->folded[DNL_Z] = true;
    patch->folded[DNL_Y] = points[0] == 1;
    patch->folded[DNL_X] = points[1] == 1;
    return dnl_filter_for(&p->axis[DNL_Y], points[0], points[0] - 1, y) &&
           dnl_filter_for(&p->axis[DNL_X], points[1],
                          points[0] == 1 ? LONGEST_KERNEL : points[1] - 1, x) &&
           y->dilation <= MOST_LATTICES / x->dilation;
}

/* Plans `c` with the given points, or returns false. */
typedef bool dnl_winograd_planner(const dnl_setup *s, dnl_convolver *c, const int points[2]);

/* Leaves the cheapest plan in `c`. Returns false if there is none. */
DNL_COLD static bool dnl_choose_points(const dnl_setup *s, dnl_convolver *c,
                                       dnl_winograd_planner *plan)
{
    int best = -1;
    double least = 0;
    for (int i = 0; i < DNL_COUNT(dnl_winograd_points); i++) {
        if (plan(s, c, dnl_winograd_points[i]) && (best < 0 || c->cycles < least)) {
            best = i;
            least = c->cycles;
        }
    }
    return best >= 0 && plan(s, c, dnl_winograd_points[best]);
}

DNL_COLD static const char *dnl_winograd_name(const dnl_filter *y, const dnl_filter *x)
{
    static const char *const names[2][3] = {{"winograd 4", "winograd 4x4", "winograd 4x6"},
                                            {"winograd 6", "winograd 6x4", "winograd 6x6"}};
    return y->points == 1 ? names[1][0] : names[y->points / 6][x->points / 3];
}

/* Appends a part to a worker's scratch, and returns its offset. */
static int64_t dnl_reserve(dnl_convolver *c, int64_t bytes)
{
    int64_t offset = c->scratch_bytes;
    c->scratch_bytes += dnl_round_up(bytes, DNL_CACHE_LINE);
    return offset;
}

/* ---- Two passes ------------------------------------------------------------------------------ */

static const double dnl_cycles_a_pass = 3.6; /* for each vector that it writes */

typedef struct dnl_passes {
    int count;        /* 1 if the tile is one pixel high */
    int64_t channels; /* at a time */
    int64_t rows[2];
    dnl_kernel kernels[2];
} dnl_passes;

static inline void dnl_run_passes(const dnl_passes *passes, const char *from, char *between,
                                  char *to, int64_t channels)
{
    dnl_call call;
    for (int64_t channel = 0; channel < channels; channel += passes->channels) {
        for (int i = 0; i < passes->count; i++) {
            call.rows = passes->rows[i];
            call.slot[DNL_SLOT_A] = i == 0 ? (char *)from + 4 * channel : between;
            call.slot[DNL_SLOT_DST] = i + 1 == passes->count ? to + 4 * channel : between;
            dnl_call_kernel(&passes->kernels[i], &call);
        }
    }
}

/* The most channels, dividing `channels`, for which `values` of each stay in L1. */
DNL_COLD static int64_t dnl_channels_a_pass(const dnl_setup *s, int64_t channels, int64_t values)
{
    int64_t lanes = s->backend->lanes, vectors = dnl_div_up(channels, lanes);
    int64_t count = dnl_min(vectors, dnl_max(s->backend->cpu->l1_bytes / 2 / (4 * lanes * values),
                                             DNL_CACHE_LINE / 4 / lanes));
    while (vectors % count)
        count--;
    return count * lanes;
}

static void dnl_add_pass(dnl_setup *s, dnl_passes *passes, dnl_dim rows, const dnl_program *program)
{
    passes->rows[passes->count] = rows.size;
    dnl_build_map(s, rows, dnl_copy_dim(passes->channels, 4, 4), program,
                  &passes->kernels[passes->count++]);
}

/* A transform that spreads a row of tiles, [row][column][channel], over
 * [point][tile][chunk][channel]. */
typedef struct dnl_spreading {
    void (*transform)(dnl_program *p, const dnl_filter *f, dnl_series from, dnl_series to);
    int64_t channels, height, width; /* of the source */
    int64_t pixel, row, tile, plane; /* bytes */
} dnl_spreading;

static dnl_spreading dnl_spreading_of_patch(const dnl_conv_patch *patch, const dnl_filter *y,
                                            const dnl_filter *x, int64_t depth)
{
    dnl_spreading layout = {dnl_transform_inputs,
                            depth,
                            y->points,
                            patch->width / x->dilation + x->all_taps - 1,
                            patch->element[DNL_X] * x->dilation,
                            patch->element[DNL_Y] * y->dilation,
                            0,
                            0};
    return layout;
}

/* Returns the bytes that lie between the passes. */
DNL_COLD static int64_t dnl_build_spreading(dnl_setup *s, const dnl_filter *y, const dnl_filter *x,
                                            const dnl_spreading *layout, dnl_passes *passes)
{
    bool flat = y->points == 1;
    passes->channels =
        dnl_channels_a_pass(s, layout->channels, flat ? 1 : y->points * layout->width);
    int64_t pixel = flat ? layout->pixel : 4 * passes->channels,
            row = dnl_odd_lines(layout->width * pixel);
    int64_t overlap = layout->transform == dnl_transform_inputs ? x->all_taps - 1 : 0;

    dnl_program program = dnl_new_program(s);
    if (!flat) {
        dnl_series rows = {DNL_SLOT_A, 0, layout->row}, between = {DNL_SLOT_DST, 0, row};
        layout->transform(&program, y, rows, between);
        dnl_add_pass(s, passes, dnl_copy_dim(layout->width, layout->pixel, pixel), &program);
    }

    program = dnl_new_program(s);
    for (int i = 0; i < y->points; i++) {
        for (int chunk = 0; chunk < x->chunks; chunk++) {
            dnl_series pixels = {DNL_SLOT_A, i * row + dnl_first_tap(x, chunk) * pixel, pixel},
                       planes = {DNL_SLOT_DST, layout->plane * i * x->points, layout->plane};
            planes.offset += 4 * dnl_round_up(layout->channels, s->backend->lanes) * chunk;
            layout->transform(&program, x, pixels, planes);
        }
    }
    dnl_add_pass(
        s, passes,
        dnl_copy_dim((layout->width - overlap) / x->outputs, x->outputs * pixel, layout->tile),
        &program);
    return flat ? 0 : y->points * row;
}

#endif

/* ================================================================================================
 * src/ops/conv/guard.h
 * ============================================================================================= */

/* The guard that keeps Winograd's method honest.
 *
 * A tile mixes all its inputs, so one huge value, or an infinity, would spoil outputs whose own
 * window is clean. So each pixel gets a size, the sum over channels of |input| * (that channel's
 * largest |weight|). A tile is safe if its total size is far from overflow, and no more than a
 * small multiple of that of its smallest window. Its rounding error is then within that multiple of
 * the plain sum's. */
#ifndef DNL_OPS_CONV_GUARD_H
#define DNL_OPS_CONV_GUARD_H

static const float dnl_greatest_imbalance = 64;
static const uint32_t dnl_greatest_size_bits = (127U + 100) << 23; /* 2^100 */

/* One lattice of a box's patch, as the guard sees it. */
typedef struct dnl_guard {
    dnl_filter y, x;
    int64_t depth, width; /* channels, and pixels in a row */
    int64_t pixel, row;   /* bytes */
    int64_t pitch;        /* bytes in a row of sizes */
    dnl_kernel magnitudes, sizes, windows;
} dnl_guard;

/* Writes the sizes of one row of pixels. `temporary` has room for the row. */
static inline void dnl_measure_row(const dnl_guard *g, const char *pixels,
                                   const char *largest_weights, char *temporary, char *sizes)
{
    dnl_call call;
    call.rows = g->width;
    call.slot[DNL_SLOT_A] = (char *)pixels;
    call.slot[DNL_SLOT_DST] = temporary;
    dnl_call_kernel(&g->magnitudes, &call);
    call.rows = 1;
    call.slot[DNL_SLOT_A] = (char *)largest_weights;
    call.slot[DNL_SLOT_B] = temporary;
    call.slot[DNL_SLOT_DST] = sizes;
    dnl_call_kernel(&g->sizes, &call);
}

/* Judges a row of tiles from the sizes of its pixels. Only `rows` by `width` outputs are wanted. */
static void dnl_judge_tiles(const dnl_guard *g, const char *sizes, int64_t rows, int64_t width,
                            char *temporary, bool *safe)
{
    dnl_call call;
    call.rows = 1;
    call.slot[DNL_SLOT_A] = (char *)sizes;
    call.slot[DNL_SLOT_DST] = temporary;
    dnl_call_kernel(&g->windows, &call);

    const float *columns = (const float *)(void *)temporary, *least = columns + rows * g->pitch / 4;
    for (int64_t first = 0; first < width; first += g->x.outputs) {
        float total = 0, smallest = least[first];
        for (int i = 0; i < g->x.outputs + g->x.all_taps - 1; i++)
            total += columns[first + i];
        for (int64_t i = first + 1; i < dnl_min(first + g->x.outputs, width); i++)
            smallest = least[i] < smallest ? least[i] : smallest;
        *safe++ = dnl_float_bits(total) < dnl_greatest_size_bits &&
                  total <= dnl_greatest_imbalance * smallest;
    }
}

/* For each column it stores the tile row's total, and then the least window of the first output
 * row, of the first two, and so on. */
DNL_COLD static void dnl_write_windows(dnl_program *p, const dnl_guard *g)
{
    dnl_series results = {DNL_SLOT_DST, 0, g->pitch};
    dnl_value across[DNL_MAX_POINTS], total = DNL_NO_VALUE, least = DNL_NO_VALUE;
    for (int row = 0; row < g->y.points; row++) {
        dnl_series pixels = {DNL_SLOT_A, row * g->pitch, 4};
        across[row] = dnl_load_item(p, pixels, 0);
        total = dnl_add_scaled(p, total, across[row], 1);
        for (int i = 1; i < g->x.all_taps; i++)
            across[row] = dnl_lane_add(p, across[row], dnl_load_item(p, pixels, i));
    }
    dnl_store_item(p, results, 0, total);
    for (int row = 0; row < g->y.outputs; row++) {
        dnl_value window = across[row];
        for (int i = 1; i < g->y.taps; i++)
            window = dnl_lane_add(p, window, across[row + i]);
        least = row == 0 ? window : dnl_lane_binary(p, DNL_LANE_MIN, window, least);
        dnl_store_item(p, results, 1 + row, least);
    }
}

/* Fills in the rest of `g`, and returns the temporary bytes that it needs. */
DNL_COLD static int64_t dnl_build_guard(dnl_setup *s, dnl_guard *g)
{
    int lanes = s->backend->lanes;
    int64_t depth = dnl_round_up(g->depth, lanes), width = dnl_round_up(g->width, lanes);
    g->pitch = 4 * (width + dnl_round_up(g->x.all_taps, lanes));

    dnl_program program = dnl_new_program(s);
    dnl_value x = dnl_lane_load(&program, dnl_place_of(DNL_SLOT_A, DNL_F32));
    dnl_lane_store(&program, dnl_place_of(DNL_SLOT_DST, DNL_F32), dnl_lane_abs(&program, x));
    dnl_build_map(s, dnl_copy_dim(g->width, g->pixel, 4 * depth), dnl_copy_dim(depth, 4, 4),
                  &program, &g->magnitudes);

    dnl_product product = dnl_product_of(DNL_METHOD_DOT, DNL_F32, DNL_F32, 1, g->width, g->depth);
    dnl_tile tile;
    DNL_CLEAR(tile);
    s->backend->tile(s->backend, &product, &tile);
    dnl_dim row = dnl_copy_dim(1, 0, 0), pixels = dnl_copy_dim(g->width, 4, 4);
    dnl_layout magnitudes = {4, 4 * depth, false};
    dnl_kernel_desc desc;
    program = dnl_raw_store_program(s, DNL_SLOT_DST);
    dnl_describe_kernel(&desc, DNL_METHOD_DOT, &row, &pixels, &program);
    dnl_use_tile(&desc, &tile);
    desc.row_counts = DNL_ROWS_EXACT;
    desc.k = g->depth;
    desc.layout[DNL_SLOT_B] = magnitudes;
    desc.b_panel = tile.nr * magnitudes.col;
    s->backend->build(s->backend, &desc, &g->sizes);

    program = dnl_new_program(s);
    dnl_write_windows(&program, g);
    dnl_build_map(s, row, dnl_copy_dim(width, 4, 4), &program, &g->windows);
    return dnl_max(g->width * 4 * depth, (1 + g->y.outputs) * g->pitch);
}

#endif

/* ================================================================================================
 * src/ops/conv/winograd.h
 * ============================================================================================= */

/* Winograd convolution of a box, cut into tiles of a few outputs each way:
 *
 *     patch --down--> --across--> inputs   [point][tile][channel]
 *                               x weights  [point][channel][output]    one product a point
 *     sums  <--down-- <--across-- products [point][tile][output]
 *
 * The sums of a tile that the guard rejects are made again directly. The tiles are in the order
 * [plane][row][lattice][column], where there is one lattice unless the kernel is dilated. */
#ifndef DNL_OPS_CONV_WINOGRAD_H
#define DNL_OPS_CONV_WINOGRAD_H

typedef struct dnl_winograd {
    dnl_convolver base;
    dnl_filter y, x;
    int64_t tile_rows, lattices, tile_cols, points;
    int64_t depth; /* the channels of all folds */
    int lanes;
    bool far_weights;
    int streams; /* that a plane of them is prefetched in */

    /* A worker's scratch, and the strides of the planes in it. */
    int64_t inputs, products, sums, between, sizes, verdicts;
    int64_t input_tile, input_plane, product_tile, product_plane, sums_pixel, sums_row;
    /* The prepared weights: the plain panels, the transformed ones, and the largest of each
     * channel. */
    int64_t transformed, panel_plane, largest;

    dnl_passes inward, outward;
    dnl_kernel multiply[2][2]; /* [the last rows of the image][the last channels] */
    dnl_guard guard;
    dnl_terms terms;
    const dnl_pair *pairs;
    dnl_weight_panels panels;
    dnl_kernel direct[2], find_largest;
    dnl_kernel transform_weights[2]; /* [a last chunk that starts early] */
} dnl_winograd;

/* ---- The weights ----------------------------------------------------------------------------- */

static void dnl_prepare_winograd(const dnl_convolver *c, const char *weights, char *prepared,
                                 int64_t panel)
{
    const dnl_winograd *w = (const dnl_winograd *)c;
    dnl_call call;
    call.rows = w->depth;
    char *plain = dnl_pack_weight_panel(&w->panels, &c->problem, weights, prepared, panel);
    for (int chunk = 0; chunk < w->x.chunks; chunk++) {
        int first = dnl_first_tap(&w->x, chunk);
        call.slot[DNL_SLOT_A] = plain + first * w->panels.tap[DNL_X];
        call.slot[DNL_SLOT_DST] = prepared + w->transformed + panel * w->points * w->panel_plane +
                                  chunk * w->panels.tap[DNL_X];
        dnl_call_kernel(&w->transform_weights[first < chunk * w->x.taps], &call);
    }
}

/* The bits of magnitudes are in order as integers, with NaN on top. */
static void dnl_find_largest_weights(const dnl_convolver *c, char *prepared)
{
    const dnl_winograd *w = (const dnl_winograd *)c;
    for (int64_t group = 0; group < c->problem.groups; group++) {
        int32_t *largest = (int32_t *)(void *)(prepared + w->largest) + group * w->depth;
        int32_t *columns =
            (int32_t *)(void *)(prepared + w->largest) + c->problem.groups * w->depth;
        memset(columns, 0, (size_t)(4 * w->depth * w->lanes));
        dnl_call call;
        call.rows = w->depth;
        call.slot[DNL_SLOT_DST] = (char *)columns;
        for (int64_t panel = 0; panel < w->panels.panels; panel++) {
            call.slot[DNL_SLOT_A] =
                prepared + (group * w->panels.panels + panel) * w->panels.panel_bytes;
            dnl_call_kernel(&w->find_largest, &call);
        }
        for (int64_t k = 0; k < w->depth; k++) {
            largest[k] = 0;
            for (int64_t lane = 0; lane < w->lanes; lane++)
                largest[k] = (int32_t)dnl_max(largest[k], *columns++);
        }
    }
}

/* ---- One block ------------------------------------------------------------------------------- */

/* The pixels of a box that one lattice has. */
typedef struct dnl_lattice {
    int64_t y, x, rows, width;
} dnl_lattice;

static inline dnl_lattice dnl_lattice_of(const dnl_winograd *w, const dnl_box *box, int64_t number)
{
    dnl_lattice l = {0, 0, box->rows, box->width};
    if (w->lattices > 1) {
        l.y = number / w->x.dilation;
        l.x = number % w->x.dilation;
        l.rows = dnl_div_up(box->rows - l.y, w->y.dilation);
        l.width = dnl_div_up(box->width - l.x, w->x.dilation);
    }
    return l;
}

/* `tile_rows` are those of one plane. */
static void dnl_transform_lattice(const dnl_winograd *w, const dnl_conv_block *block, int64_t plane,
                                  int64_t lattice, int64_t tile_rows)
{
    const dnl_guard *guard = &w->guard;
    const dnl_conv_patch *patch = &w->base.patch;
    const char *largest = block->weights + w->largest + 4 * block->box.group * w->depth;
    dnl_lattice l = dnl_lattice_of(w, &block->box, lattice);
    const char *pixels = block->patch + plane * patch->plane + l.y * patch->output[DNL_Y] +
                         l.x * patch->output[DNL_X];

    char *scratch = block->scratch, *between = scratch + w->between;
    for (int64_t row = 0, measured = 0; row < tile_rows; row++) {
        int64_t top = row * w->y.outputs;
        int64_t tile = ((plane * tile_rows + row) * w->lattices + lattice) * w->tile_cols;
        for (; measured < top + w->y.points; measured++)
            dnl_measure_row(guard, pixels + measured * guard->row, largest, between,
                            scratch + w->sizes + measured * guard->pitch);
        dnl_judge_tiles(guard, scratch + w->sizes + top * guard->pitch,
                        dnl_min(w->y.outputs, l.rows - top), l.width, between,
                        (bool *)(scratch + w->verdicts) + tile);
        dnl_run_passes(&w->inward, pixels + top * guard->row, between,
                       scratch + w->inputs + tile * w->input_tile, w->depth);
    }
}

static void dnl_multiply_points(const dnl_winograd *w, const dnl_conv_block *block,
                                int64_t tile_rows)
{
    const dnl_convolver *c = &w->base;
    int64_t panel_bytes = w->points * w->panel_plane;
    const char *group =
        block->weights + w->transformed + block->box.group * w->panels.panels * panel_bytes;
    const char *weights = group + block->output / c->tile.nr * panel_bytes;
    const char *next = block->output + c->outputs < c->problem.outputs
                           ? weights + c->outputs / c->tile.nr * panel_bytes
                           : group;

    dnl_region plane = {NULL, w->panel_plane / w->streams, panel_bytes,
                        dnl_div_up(block->outputs, c->tile.nr)},
               ahead[DNL_MOST_REGIONS];
    dnl_call call;
    call.rows = tile_rows * w->lattices * w->tile_cols;
    call.count = w->x.chunks;
    call.a_step = 4 * dnl_round_up(w->depth, w->lanes);
    call.b_step = w->panels.tap[DNL_X];
    call.ahead = ahead;
    for (int64_t point = 0; point < w->points; point++) {
        call.slot[DNL_SLOT_A] = block->scratch + w->inputs + point * w->input_plane;
        call.slot[DNL_SLOT_B] = (char *)weights + point * w->panel_plane;
        call.slot[DNL_SLOT_DST] = block->scratch + w->products + point * w->product_plane;
        plane.start = point + 1 < w->points ? weights + (point + 1) * w->panel_plane : next;
        ahead[0] = plane;
        ahead[w->far_weights].rows = 0;
        if (c->far_images)
            dnl_list_rows_ahead(block->ahead, point, w->points, ahead + w->far_weights,
                                DNL_MOST_REGIONS - 1);
        dnl_call_kernel(
            &w->multiply[tile_rows < c->patch.planes * w->tile_rows][block->outputs < c->outputs],
            &call);
    }
}

/* Makes one row of one tile's sums by the plain sum. */
static void dnl_redo_directly(const dnl_winograd *w, const dnl_conv_block *block, int64_t y,
                              int64_t x, char *sums)
{
    const dnl_convolver *c = &w->base;
    dnl_call call;
    call.rows = w->x.outputs;
    call.count = w->terms.count;
    call.pairs = w->pairs;
    call.slot[DNL_SLOT_A] =
        (char *)block->patch + y * c->patch.output[DNL_Y] + x * c->patch.output[DNL_X];
    call.slot[DNL_SLOT_B] =
        (char *)block->weights +
        (block->box.group * w->panels.panels + block->output / c->tile.nr) * w->panels.panel_bytes;
    call.slot[DNL_SLOT_DST] = sums + x * w->sums_pixel;
    dnl_call_kernel(&w->direct[block->outputs < c->outputs], &call);
}

static void dnl_finish_plane(const dnl_winograd *w, const dnl_conv_block *block, int64_t plane,
                             int64_t tile_rows)
{
    char *scratch = block->scratch, *sums = scratch + w->sums;
    int64_t tile = plane * tile_rows * w->lattices * w->tile_cols, tall = dnl_tile_span(&w->y);
    for (int64_t top = 0; top < block->box.rows; top += tall) {
        int64_t height = dnl_min(tall, block->box.rows - top);
        for (int64_t lattice = 0; lattice < w->lattices; lattice++, tile += w->tile_cols) {
            dnl_lattice l = dnl_lattice_of(w, &block->box, lattice);
            const bool *safe = (const bool *)(scratch + w->verdicts) + tile;
            dnl_run_passes(&w->outward, scratch + w->products + tile * w->product_tile,
                           scratch + w->between, sums + l.y * w->sums_row + l.x * w->sums_pixel,
                           block->outputs);
            for (int64_t x = l.x; x < block->box.width; x += dnl_tile_span(&w->x), safe++)
                for (int64_t y = l.y; !*safe && y < height; y += w->y.dilation)
                    dnl_redo_directly(w, block, top + y, x, sums + y * w->sums_row);
        }
        dnl_finish_rows(&w->base, block, top, height, sums, w->sums_row);
    }
}

static void dnl_compute_winograd(const dnl_convolver *c, dnl_conv_block *block)
{
    const dnl_winograd *w = (const dnl_winograd *)c;
    const int64_t planes = block->box.planes,
                  tile_rows = dnl_div_up(block->box.rows, dnl_tile_span(&w->y));
    for (int64_t plane = 0; block->new_patch && plane < planes; plane++)
        for (int64_t lattice = 0; lattice < w->lattices; lattice++)
            dnl_transform_lattice(w, block, plane, lattice, tile_rows);
    dnl_multiply_points(w, block, planes * tile_rows);
    for (int64_t plane = 0; plane < planes; plane++) {
        if (plane > 0)
            dnl_next_plane(c, block);
        dnl_finish_plane(w, block, plane, tile_rows);
    }
}

#endif

/* ================================================================================================
 * src/ops/conv/winograd_plan.h
 * ============================================================================================= */

/* Chooses Winograd's tile and box by estimated cycles, and builds its kernels. */
#ifndef DNL_OPS_CONV_WINOGRAD_PLAN_H
#define DNL_OPS_CONV_WINOGRAD_PLAN_H

/* ---- Planning -------------------------------------------------------------------------------- */

static inline int64_t dnl_tiles_in_box(const dnl_winograd *w)
{
    return w->base.patch.planes * w->tile_rows * w->lattices * w->tile_cols;
}

/* Sets the box to so many tiles, and prices it. More rows than a plane has mean several planes. */
DNL_COLD static void dnl_price_winograd(const dnl_setup *s, dnl_winograd *w, int64_t tile_rows,
                                        int64_t tile_cols)
{
    const double pass = dnl_cycles_a_pass, guard = 4.2, call = 100, row_of_tiles = 60;
    dnl_convolver *c = &w->base;
    const dnl_conv_problem *p = &c->problem;
    dnl_conv_patch *patch = &c->patch;
    const double l2 = (double)s->backend->cpu->l2_bytes;
    int64_t down = dnl_div_up(p->axis[DNL_Y].out, dnl_tile_span(&w->y));
    w->tile_rows = dnl_min(tile_rows, down);
    w->tile_cols = tile_cols;
    patch->planes = tile_rows / w->tile_rows;
    patch->rows = w->tile_rows * dnl_tile_span(&w->y);
    patch->width = tile_cols * dnl_tile_span(&w->x);
    dnl_lay_out_patch(patch, p, 4 * (int64_t)w->lanes);

    int64_t tiles = dnl_tiles_in_box(w), depth = w->x.chunks * w->depth;
    dnl_product product =
        dnl_product_of(DNL_METHOD_BROADCAST, DNL_F32, DNL_F32, tiles, p->outputs, depth);
    s->backend->tile(s->backend, &product, &c->tile);
    c->outputs = dnl_even_block(
        p->outputs, (int64_t)(l2 / 8) / (4 * dnl_max(w->points * tiles, depth)), c->tile.nr);
    w->sums_pixel = dnl_odd_lines(4 * dnl_round_up(c->outputs, c->tile.nr));

    double in = (double)dnl_div_up(w->depth, w->lanes),
           out = (double)dnl_div_up(p->outputs, w->lanes);
    double points = (double)w->points, pixels = w->y.outputs * w->x.outputs;
    double halo = (1 + (w->y.taps - 1.0) / (double)(w->tile_rows * w->y.outputs)) *
                  (1 + (w->x.all_taps - 1.0) / (double)(tile_cols * w->x.outputs));
    double down_pass = w->y.points > 1 ? w->y.points * w->x.outputs : 2;
    double transforms =
        (double)tiles * (in * (pass * (points * w->x.chunks + down_pass) + guard * halo * pixels) +
                         out * pass * (points + down_pass) + 3 * pixels +
                         row_of_tiles * (w->y.outputs + 2) / (double)tile_cols);
    double multiplies =
        points * (c->tile.cycles + call * (double)dnl_div_up(p->outputs, c->outputs));

    /* What does not fit in L2 comes from further off for every box: the weights first. */
    double weights = 4 * points * (double)(depth * p->outputs),
           blocks = 4 * points * (double)(tiles * (depth + c->outputs)) + (double)patch->bytes;
    double crowding = (weights + blocks - 0.7 * l2) / (0.6 * l2);
    double far_bytes =
        weights * dnl_smaller(dnl_larger(crowding, 0), 1) + 2 * dnl_larger(blocks - 0.6 * l2, 0);
    double waiting = dnl_stream_cycles(s->backend->cpu, far_bytes),
           overlap = (0.5 + dnl_smaller(2 * (double)(depth * c->outputs) / l2, 0.5)) *
                     dnl_smaller(multiplies, waiting);
    double box = dnl_larger(multiplies, waiting) + overlap +
                 transforms * (0.8 + blocks / l2 * 7 / s->backend->cpu->speeds.one_stream) +
                 (double)patch->planes * dnl_patch_cycles(s->backend, patch, p);

    double boxes = (double)(p->batch.size * p->groups * p->axis[DNL_Z].out *
                            dnl_div_up(p->axis[DNL_X].out, patch->width)) *
                   (double)down / (double)tile_rows;
    double preparing = dnl_is_constant(s, p->route.b)
                           ? 0
                           : (double)p->groups * dnl_larger(weights / w->lanes * 1.5, 2 * waiting);
    c->cycles = boxes * box + dnl_finishing_cycles(s, c, w->sums_pixel, 4) + preparing;
}

/* Leaves the best box for the filters in `w`. */
DNL_COLD static void dnl_choose_winograd_box(const dnl_setup *s, dnl_winograd *w)
{
    enum { MOST_TILES = 64, WIDEST = 32 };
    const dnl_conv_problem *p = &w->base.problem;
    int64_t down = dnl_div_up(p->axis[DNL_Y].out, dnl_tile_span(&w->y)),
            across = dnl_div_up(p->axis[DNL_X].out, dnl_tile_span(&w->x));
    int64_t best_rows = 1, best_cols = 1;
    double best = -1;
    for (int64_t widest = down == 1 ? MOST_TILES : WIDEST; widest >= 8; widest /= 2) {
        int64_t cols =
            dnl_even_block(across, (down == 1 ? 1 : w->y.dilation) * widest / w->lattices, 1);
        int64_t planes = cols == across ? dnl_most_planes(p) : 1;
        for (int64_t most = 1;
             most <= planes * down && (most == 1 || most * w->lattices * cols <= MOST_TILES);
             most += most < 4 ? 1 : most / 4) {
            int64_t rows = most <= down ? dnl_even_block(down, most, 1)
                                        : down * dnl_even_block(planes, most / down, 1);
            dnl_price_winograd(s, w, rows, cols);
            if (best < 0 || w->base.cycles < best) {
                best = w->base.cycles;
                best_rows = rows;
                best_cols = cols;
            }
        }
    }
    dnl_price_winograd(s, w, best_rows, best_cols);
}

DNL_COLD static bool dnl_plan_winograd_with(const dnl_setup *s, dnl_convolver *c,
                                            const int points[2])
{
    dnl_winograd *w = (dnl_winograd *)c;
    const dnl_conv_problem *p = &w->base.problem;
    if (!dnl_choose_filters(p, points, &w->y, &w->x, &w->base.patch))
        return false;
    w->points = (int64_t)points[0] * points[1];
    w->lattices = w->y.dilation * w->x.dilation;
    w->depth = p->inputs * dnl_patch_folds(&w->base.patch, p);
    dnl_choose_winograd_box(s, w);
    return true;
}

DNL_COLD static bool dnl_plan_winograd(const dnl_setup *s, const dnl_conv_problem *p,
                                       dnl_winograd *w)
{
    if (!dnl_suits_winograd(p, p->weights_type))
        return false;
    DNL_CLEAR(*w);
    w->base.problem = *p;
    w->lanes = s->backend->lanes;
    return dnl_choose_points(s, &w->base, dnl_plan_winograd_with);
}

/* ---- Building -------------------------------------------------------------------------------- */

/* Returns the bytes that lie between its two passes. */
DNL_COLD static int64_t dnl_build_outward(dnl_setup *s, dnl_winograd *w)
{
    bool flat = w->y.points == 1;
    int64_t width = w->tile_cols * w->x.outputs, sums_pixel = w->sums_pixel * w->x.dilation;
    w->outward.channels =
        dnl_channels_a_pass(s, w->product_tile / 4, flat ? 1 : w->y.points * width);
    int64_t pixel = flat ? sums_pixel : 4 * w->outward.channels, row = dnl_odd_lines(width * pixel);

    dnl_program program = dnl_new_program(s);
    for (int i = 0; i < w->y.points; i++) {
        dnl_series planes = {DNL_SLOT_A, w->product_plane * i * w->x.points, w->product_plane},
                   pixels = {DNL_SLOT_DST, i * row, pixel};
        dnl_transform_outputs(&program, &w->x, planes, pixels);
    }
    dnl_add_pass(s, &w->outward, dnl_copy_dim(w->tile_cols, w->product_tile, w->x.outputs * pixel),
                 &program);
    if (flat)
        return 0;

    program = dnl_new_program(s);
    dnl_series between = {DNL_SLOT_A, 0, row},
               sums = {DNL_SLOT_DST, 0, w->sums_row * w->y.dilation};
    dnl_transform_outputs(&program, &w->y, between, sums);
    dnl_add_pass(s, &w->outward, dnl_copy_dim(width, pixel, sums_pixel), &program);
    return w->y.points * row;
}

DNL_COLD static void dnl_build_winograd_weights(dnl_setup *s, dnl_winograd *w)
{
    dnl_convolver *c = &w->base;
    const dnl_conv_problem *p = &c->problem;
    int64_t line = 4 * (int64_t)c->tile.nr;
    w->terms = dnl_order_terms(&c->patch, p, p->inputs);
    dnl_build_weight_panels(s, &w->panels, p, &w->terms, &c->tile);
    w->pairs = dnl_list_terms(s, &w->terms, false, w->panels.term_bytes);
    c->parts = p->groups * w->panels.panels;
    /* Odd, so that the planes fall in different sets. */
    w->panel_plane = (w->x.chunks * w->depth | 1) * line;
    w->transformed = dnl_round_up(c->parts * w->panels.panel_bytes, DNL_CACHE_LINE);
    w->largest = w->transformed + c->parts * w->points * w->panel_plane;
    c->prepared_bytes = w->largest + 4 * w->depth * (p->groups + w->lanes);

    dnl_series taps = {DNL_SLOT_A, 0, w->panels.tap[DNL_X]},
               planes = {DNL_SLOT_DST, 0, w->panel_plane};
    int repeated = w->x.chunks * w->x.taps - w->x.all_taps;
    for (int early = 0; early <= (repeated > 0); early++) {
        dnl_program program = dnl_new_program(s);
        dnl_transform_weights(&program, &w->y, &w->x, early * repeated, taps, w->panels.tap[DNL_Y],
                              planes);
        dnl_build_map(s, dnl_copy_dim(w->depth, line, line), dnl_copy_dim(c->tile.nr, 4, 4),
                      &program, &w->transform_weights[early]);
    }

    dnl_program program = dnl_new_program(s);
    dnl_value largest = dnl_lane_load(&program, dnl_place_of(DNL_SLOT_DST, DNL_S32));
    for (int i = 0; i < w->y.taps * w->x.all_taps * c->tile.nr / w->lanes; i++) {
        int vectors = c->tile.nr / w->lanes;
        dnl_series vectors_of_tap = {DNL_SLOT_A, i / vectors * w->depth * line,
                                     4 * (int64_t)w->lanes};
        largest = dnl_lane_binary(
            &program, DNL_LANE_IMAX, largest,
            dnl_lane_abs(&program, dnl_load_item(&program, vectors_of_tap, i % vectors)));
    }
    dnl_lane_store(&program, dnl_place_of(DNL_SLOT_DST, DNL_S32), largest);
    dnl_build_map(s, dnl_copy_dim(w->depth, line, 4 * (int64_t)w->lanes),
                  dnl_copy_dim(w->lanes, 4, 4), &program, &w->find_largest);
}

DNL_COLD static void dnl_build_winograd_products(dnl_setup *s, dnl_winograd *w)
{
    const dnl_convolver *c = &w->base;
    const dnl_conv_problem *p = &c->problem;
    dnl_program program = dnl_raw_store_program(s, DNL_SLOT_DST);
    dnl_dim pixels = dnl_copy_dim(w->x.outputs, 0, w->sums_pixel * w->x.dilation),
            channels = dnl_copy_dim(c->outputs, 0, 4);
    dnl_kernel_desc desc;
    dnl_describe_kernel(&desc, DNL_METHOD_BROADCAST, &pixels, &channels, &program);
    dnl_describe_patch_product(&desc, &c->patch, &w->terms, &w->panels, &c->tile);
    desc.row_counts = DNL_ROWS_EXACT;
    desc.layout[DNL_SLOT_A].row *= w->x.dilation;
    desc.layout[DNL_SLOT_DST].padded = true;
    dnl_build_full_and_last(s, &desc, p->outputs, w->direct);

    int64_t tiles = dnl_tiles_in_box(w);
    desc.layout[DNL_SLOT_A].row = w->input_tile;
    desc.layout[DNL_SLOT_DST].row = w->product_tile;
    desc.b_panel = w->points * w->panel_plane;
    desc.k = w->depth;
    desc.batch = w->x.chunks > 1 ? DNL_BATCH_STRIDED : DNL_BATCH_SINGLE;
    w->far_weights =
        w->panels.panels * desc.b_panel + c->scratch_bytes > s->backend->cpu->l2_bytes * 9 / 10;
    desc.prefetch_rate = (w->far_weights ? 4.0 / (double)tiles : 0) +
                         dnl_plan_ahead(s->backend->cpu, &w->base) /
                             (double)(w->points * tiles * w->x.chunks * w->depth * c->outputs);
    w->streams = desc.prefetch_streams = !w->far_weights || c->far_images ? 1 : tiles <= 32 ? 4 : 2;
    desc.prefetch_gap = w->panel_plane / w->streams;
    desc.output_is_near = true;
    desc.rows = tiles;
    dnl_build_full_and_last(s, &desc, p->outputs, w->multiply[0]);
    desc.rows = dnl_div_up(dnl_rows_in_last_box(&c->patch, p), dnl_tile_span(&w->y)) * w->lattices *
                w->tile_cols % tiles;
    dnl_build_full_and_last(s, &desc, p->outputs, w->multiply[1]);
}

DNL_COLD static void dnl_build_winograd(dnl_setup *s, dnl_winograd *w, dnl_output out)
{
    dnl_convolver *c = &w->base;
    const dnl_conv_problem *p = &c->problem;
    const dnl_conv_patch *patch = &c->patch;
    c->name = dnl_winograd_name(&w->y, &w->x);
    c->compute = dnl_compute_winograd;
    c->prepare = dnl_prepare_winograd;
    c->conclude = dnl_find_largest_weights;
    c->whole_boxes = true;
    if (dnl_box_count(patch, p) < (double)(patch->planes * c->workers))
        c->outputs = dnl_min(c->outputs, dnl_block_for_count(p->outputs, c->workers, c->tile.nr));

    int64_t tiles = dnl_tiles_in_box(w);
    w->input_tile = 4 * dnl_round_up(w->depth, w->lanes) * w->x.chunks;
    w->input_tile = w->input_tile % 1024 ? w->input_tile : dnl_odd_lines(w->input_tile);
    w->input_plane = dnl_odd_lines(tiles * w->input_tile);
    w->product_tile = 4 * dnl_round_up(c->outputs, w->lanes);
    w->product_plane = dnl_odd_lines(tiles * w->product_tile);
    w->sums_row = dnl_odd_lines(patch->width * w->sums_pixel);
    dnl_spreading inputs = dnl_spreading_of_patch(patch, &w->y, &w->x, w->depth);
    inputs.tile = w->input_tile;
    inputs.plane = w->input_plane;
    dnl_guard *guard = &w->guard;
    guard->y = w->y;
    guard->x = w->x;
    guard->depth = w->depth;
    guard->width = inputs.width;
    guard->pixel = inputs.pixel;
    guard->row = inputs.row;

    int64_t between = dnl_build_guard(s, guard);
    between = dnl_max(between, dnl_build_spreading(s, &w->y, &w->x, &inputs, &w->inward));
    w->between = dnl_reserve(c, dnl_max(between, dnl_build_outward(s, w)));
    w->inputs = dnl_reserve(c, w->points * w->input_plane);
    w->products = dnl_reserve(c, w->points * w->product_plane);
    w->sums = dnl_reserve(c, dnl_tile_span(&w->y) * w->sums_row);
    w->sizes = dnl_reserve(c, (patch->rows + w->y.taps - 1) * guard->pitch);
    w->verdicts = dnl_reserve(c, tiles);
    dnl_build_winograd_weights(s, w);
    dnl_build_winograd_products(s, w);
    dnl_build_finisher(s, c, &out, w->sums_pixel, 4);
    dnl_add_convolver(s, c);
}

#endif

/* ================================================================================================
 * src/ops/conv/gradient.h
 * ============================================================================================= */

/* The gradient of the weights: for each tap, a product that sums over pixels,
 *
 *     sums[tap][input][output] += patch[pixel + tap][input] * diff_dst[pixel][output]
 *
 * with the rows of a box as its terms. The outputs go in the lanes, unless there are so few that it
 * is better to swap the factors. The boxes are shared among a few splits, whose number follows the
 * shape alone, and each has sums of its own. Later stages add them up, and move them to
 * diff_weights.
 *
 * A bf16 multiply takes two neighbours along the sum. Those are one pixel of two planes, so that
 * any tap is still just an offset, and a plane without a partner has zeros in both factors. */
#ifndef DNL_OPS_CONV_GRADIENT_H
#define DNL_OPS_CONV_GRADIENT_H

enum { DNL_GRADIENT_REGIONS = 48 }; /* a call may prefetch all the rows of a box */

/* One box, for one block of inputs and one of outputs. */
typedef struct dnl_gradient_block {
    dnl_box box;
    int64_t input, output, outputs; /* channels within each group */
    bool new_patch, first, last;    /* of the split */
    const char *patch, *diff;
    char *scratch, *sums;
    dnl_image_rows ahead[2]; /* of the next box's diff_dst and src */
} dnl_gradient_block;

/* The first member of each method's plan. The problem is the forward one. Its dst is diff_dst, and
 * its weights are not used. */
typedef struct dnl_gradient dnl_gradient;
struct dnl_gradient {
    dnl_convolver base;
    /* What the patch is filled from, starting at a block's first input. If it has only some inputs
     * of a single group, each passes for a group. */
    dnl_conv_problem source;
    dnl_terms terms;
    void (*add_box)(const dnl_gradient *self, const dnl_gradient_block *block);
    int sums_slot;
    int64_t splits, tasks_a_split;
    int64_t inputs;        /* in a block */
    int64_t blocks_a_task; /* of output channels, which then share each patch */
    double cycles_a_split; /* beyond those of its boxes */
    bool swapped, has_bias;
    /* Bytes in the sums. A step is along a term's k, and the bias's sums follow the weights'. */
    int64_t split_bytes, group_bytes, term_bytes, step_bytes, output_bytes, bias_offset;
    bool src_in_place;  /* the patch then only holds its strides */
    bool diff_in_place; /* or else a box of it starts a worker's scratch */
    int64_t diff_channel, diff_pixel, diff_row, diff_plane;
    dnl_mover diff_movers[2];    /* [the second of a pair] */
    const dnl_pair *offsets;     /* of the terms in the patch, as `a` */
    const dnl_pair *lines[2];    /* [for the bias]: the offsets of a box's rows */
    dnl_kernel kernels[2][2][2]; /* [for the bias][the image's last columns][the last outputs] */
};

/* ---- Running --------------------------------------------------------------------------------- */

static inline int64_t dnl_term_offset(const dnl_gradient *g, int64_t term)
{
    return (int64_t)(intptr_t)g->offsets[term].a;
}

/* Points the block at its box of diff_dst. */
static void dnl_stage_diff(const dnl_gradient *g, const char *diff, dnl_gradient_block *block)
{
    const dnl_conv_problem *p = &g->base.problem;
    const dnl_conv_patch *patch = &g->base.patch;
    const dnl_box *box = &block->box;
    const char *corner = diff + dnl_box_offset(p, box, block->output, DNL_SLOT_DST);
    block->diff = g->diff_in_place ? corner : block->scratch;
    if (g->base.whole_boxes &&
        (block->first || box->rows < patch->rows || box->width < patch->width))
        memset(block->scratch, 0, (size_t)(patch->planes * g->diff_plane));
    dnl_call call;
    for (int64_t plane = 0; plane < box->planes && !g->diff_in_place; plane++) {
        for (int64_t row = 0; row < box->rows; row++) {
            call.slot[DNL_SLOT_A] = (char *)corner +
                                    plane * dnl_plane_dim(p)->stride[DNL_SLOT_DST] +
                                    row * p->pixel[DNL_Y].stride[DNL_SLOT_DST];
            call.slot[DNL_SLOT_DST] = block->scratch + plane * g->diff_plane + row * g->diff_row;
            dnl_move_row(&g->diff_movers[patch->paired && plane], &call, box->width,
                         box->groups * block->outputs);
        }
    }
}

/* Points the block at its part of src, which is box `number`. */
static void dnl_stage_src(const dnl_gradient *g, const dnl_patch_job *job, int64_t number,
                          char *scratch, dnl_gradient_block *block)
{
    const dnl_conv_patch *patch = &g->base.patch;
    dnl_box box = dnl_staged_part(&g->base, block->box);
    char *to = scratch + DNL_CACHE_LINE;
    if (g->source.groups > g->base.problem.groups) {
        box.groups = dnl_min(g->inputs, g->source.groups - block->input);
        if (block->first && box.groups < g->inputs) /* nobody reads the sums of the rest */
            memset(to, 0, (size_t)patch->bytes);
    }
    block->patch = !g->src_in_place
                       ? to
                       : dnl_image_of_box(job, &box) + box.z * patch->output[DNL_Z] +
                             box.y * patch->output[DNL_Y] + box.x * patch->output[DNL_X];
    if (block->first)
        memset(scratch, 0xFF, sizeof(dnl_held_patch));
    if (!g->src_in_place)
        dnl_fill_patch(job, &box, number, (dnl_held_patch *)(void *)scratch, to);
}

/* Adds a box to the sums of the terms, starting with `from`. After the last comes the bias. With a
 * dynamic width there is one row, and each of its pixels is a term of the kernel's. */
static void dnl_add_terms(const dnl_gradient *g, const dnl_gradient_block *block, int64_t from,
                          bool first)
{
    static const uint32_t ones[] = {0x3F800000, 0x3F803F80}; /* one f32, and two bf16 */
    const dnl_convolver *c = &g->base;
    const dnl_box *box = &block->box;
    bool dynamic = c->problem.dynamic_width, last_cols = box->width < c->patch.width && !dynamic;
    int src = g->swapped ? DNL_SLOT_B : DNL_SLOT_A, diff = g->swapped ? DNL_SLOT_A : DNL_SLOT_B;
    dnl_region ahead[DNL_GRADIENT_REGIONS];
    dnl_call call;
    call.ahead = ahead;
    call.count = dynamic ? box->width : box->rows * (c->patch.paired ? 1 : box->planes);
    call.partials = !first;
    int64_t end = g->terms.count + (g->has_bias && block->input == 0);
    for (int64_t group = 0; group < box->groups; group++) {
        const char *pixels = block->patch + group * c->problem.inputs * c->patch.channel;
        call.slot[diff] = (char *)block->diff + group * c->problem.outputs * g->diff_channel;
        for (int64_t term = from; term < end; term++) {
            bool is_bias = term == g->terms.count;
            if (c->far_images && !is_bias)
                dnl_list_rows_ahead(block->ahead, group * g->terms.count + term,
                                    g->terms.count * box->groups, ahead, DNL_COUNT(ahead));
            call.rows = g->swapped ? block->outputs : is_bias ? 1 : g->terms.k;
            call.pairs = g->lines[is_bias];
            call.slot[src] = is_bias ? (char *)&ones[c->patch.paired]
                                     : (char *)pixels + dnl_term_offset(g, term);
            call.slot[DNL_SLOT_PARTIAL] = block->sums + group * g->group_bytes +
                                          (is_bias ? g->bias_offset : term * g->term_bytes);
            dnl_call_kernel(&g->kernels[is_bias][last_cols][block->outputs < c->outputs], &call);
        }
    }
}

static void dnl_add_box_directly(const dnl_gradient *g, const dnl_gradient_block *block)
{
    dnl_add_terms(g, block, 0, block->first);
}

static inline int64_t dnl_input_blocks(const dnl_gradient *g)
{
    return g->inputs ? dnl_div_up(g->base.problem.inputs, g->inputs) : 1;
}

DNL_COLD static int64_t dnl_tasks_a_split(const dnl_gradient *g)
{
    const dnl_convolver *c = &g->base;
    return dnl_div_up(c->problem.outputs, g->blocks_a_task * c->outputs) *
           dnl_div_up(c->problem.groups, c->patch.groups) * dnl_input_blocks(g);
}

/* Has the block prefetch its outputs of box `number`, and the last of a task's blocks its src. */
static void dnl_look_at_next_box(const dnl_conv_job *job, int64_t number, bool with_src,
                                 dnl_gradient_block *block)
{
    const dnl_conv_problem *p = &job->c->problem;
    dnl_box box = dnl_locate_box(job, number);
    dnl_view view = dnl_view_of(p->dst_type, p->pixel[DNL_X].stride[DNL_SLOT_DST],
                                p->channel.stride[DNL_SLOT_DST]);
    const char *corner =
        job->frame->call.slot[p->route.dst] + dnl_box_offset(p, &box, block->output, DNL_SLOT_DST);
    dnl_image_rows diff = {dnl_region_in(&view, corner, box.width, box.groups * block->outputs),
                           box.rows, p->pixel[DNL_Y].stride[DNL_SLOT_DST]};
    block->ahead[0] = diff;
    if (with_src)
        block->ahead[1] = dnl_source_rows(job, number);
    for (dnl_image_rows *rows = block->ahead; rows < block->ahead + 2; rows++) {
        if (rows->count > 1 && rows->first.rows == 1 && rows->first.row_bytes == rows->stride) {
            rows->first.row_bytes *= rows->count; /* one region is quicker to list */
            rows->count = 1;
        }
    }
}

static void dnl_gradient_task(void *context, int64_t task, int worker)
{
    const dnl_conv_job *job = (const dnl_conv_job *)context;
    const dnl_convolver *c = job->c;
    const dnl_gradient *g = (const dnl_gradient *)c;
    dnl_gradient_block block;
    int64_t all = c->problem.outputs, wide = g->blocks_a_task * c->outputs;
    int64_t first_output = dnl_next_digit(&task, dnl_div_up(all, wide)) * wide,
            end_output = dnl_min(first_output + wide, all);
    block.input = dnl_next_digit(&task, dnl_input_blocks(g)) * g->inputs;
    int64_t groups = dnl_next_digit(&task, job->group_blocks), split = task;
    int64_t boxes = job->tasks / job->output_blocks / job->group_blocks;
    int64_t first = boxes * split / g->splits, end = boxes * (split + 1) / g->splits;

    char *scratch = job->scratch + worker * dnl_conv_worker_bytes(c);
    char *sums = job->prepared + split * g->split_bytes +
                 groups * c->patch.groups * g->group_bytes + block.input * g->step_bytes;
    dnl_patch_job patches = job->patches;
    patches.problem = &g->source;
    if (patches.src) /* an empty tensor may have no address */
        patches.src += block.input * c->problem.src_channel;
    block.scratch = scratch + DNL_CACHE_LINE + dnl_round_up(c->patch.bytes, DNL_CACHE_LINE);
    for (int64_t box = first; box < end; box++) {
        int64_t number = box * job->group_blocks + groups;
        block.box = dnl_locate_box(job, number);
        block.first = box == first;
        block.last = box + 1 == end;
        dnl_stage_src(g, &patches, number, scratch, &block);
        for (block.output = first_output; block.output < end_output; block.output += c->outputs) {
            block.outputs = dnl_min(c->outputs, all - block.output);
            block.new_patch = block.output == first_output;
            block.sums = sums + block.output * g->output_bytes;
            block.ahead[0].count = block.ahead[1].count = 0;
            if (c->far_images && box + 1 < boxes)
                dnl_look_at_next_box(job, number + job->group_blocks,
                                     block.output + block.outputs == end_output, &block);
            dnl_stage_diff(g, job->frame->call.slot[c->problem.route.dst], &block);
            g->add_box(g, &block);
        }
    }
}

static void dnl_run_gradient(const void *plan, const dnl_frame *frame)
{
    const dnl_gradient *g = (const dnl_gradient *)plan;
    const dnl_convolver *c = &g->base;
    dnl_conv_job job;
    dnl_start_conv_job(&job, c, frame);

    job.prepared = frame->call.slot[g->sums_slot];
    if (job.tasks < g->splits * job.output_blocks * job.group_blocks) /* some split has no box */
        memset(job.prepared, 0, (size_t)(g->splits * g->split_bytes));

    dnl_spread(frame, c->workers, g->splits * g->tasks_a_split, dnl_gradient_task, &job);
}

#endif

/* ================================================================================================
 * src/ops/conv/gradient_plan.h
 * ============================================================================================= */

/* Plans and builds the direct gradient of the weights, and what the other methods share with it. */
#ifndef DNL_OPS_CONV_GRADIENT_PLAN_H
#define DNL_OPS_CONV_GRADIENT_PLAN_H

/* ---- Planning -------------------------------------------------------------------------------- */

enum { DNL_GRADIENT_WIDTH = 128, DNL_GRADIENT_PIXELS = 256 }; /* of a box */

DNL_COLD static void dnl_start_gradient(dnl_gradient *g, const dnl_conv_problem *p)
{
    g->base.problem = g->source = *p;
    g->inputs = p->inputs;
}

/* What both tensors hold of one group, for each pixel of diff_dst. */
DNL_COLD static double dnl_bytes_a_pixel(const dnl_conv_problem *p)
{
    const dnl_axis *y = &p->axis[DNL_Y], *x = &p->axis[DNL_X];
    return (double)(p->inputs * dnl_type_size(p->src_type)) * (double)y->in / (double)y->out *
               (double)x->in / (double)x->out +
           (double)(p->outputs * dnl_type_size(p->dst_type));
}

/* Whether every window along an axis lies inside src. */
static inline bool dnl_meets_no_padding(const dnl_axis *axis)
{
    return axis->pad == 0 && dnl_patch_extent(axis, false, axis->out) <= axis->in;
}

/* Small images share a box. The patch is laid out for one. */
DNL_COLD static void dnl_stack_planes(const dnl_cpu *cpu, const dnl_conv_problem *p,
                                      dnl_conv_patch *patch)
{
    int64_t rows = p->axis[DNL_Y].out, width = p->axis[DNL_X].out;
    if (patch->paired || patch->rows < rows || patch->width < width || p->dynamic_width)
        return;
    patch->planes = dnl_even_block(
        dnl_most_planes(p),
        dnl_min(DNL_GRADIENT_PIXELS / (rows * width), cpu->l2_bytes / 4 / patch->bytes), 1);
    dnl_lay_out_patch(patch, p, 1);
}

/* Gives the patch the strides of src itself. */
DNL_COLD static void dnl_read_src_in_place(dnl_gradient *g)
{
    const dnl_conv_problem *p = &g->base.problem;
    dnl_conv_patch *patch = &g->base.patch;
    g->src_in_place = true;
    for (int i = 0; i < DNL_AXES; i++) {
        const dnl_axis *axis = &p->axis[i];
        patch->folded[i] = false;
        patch->element[i] = axis->src_stride;
        patch->tap[i] = (axis->taps > 1 ? axis->dilation : 1) * axis->src_stride;
        patch->output[i] = (axis->out > 1 ? axis->stride : 1) * axis->src_stride;
    }
    patch->channel = p->src_channel;
    patch->plane =
        dnl_plane_dim(p) == &p->batch ? p->batch.stride[DNL_SLOT_A] : patch->output[DNL_Z];
    patch->bytes = 0;
}

/* Makes each tap a term of its own. */
static inline void dnl_separate_taps(dnl_gradient *g)
{
    g->terms.k = g->inputs;
    g->terms.count = dnl_conv_taps(&g->base.problem);
}

static inline bool dnl_weights_go_by_input(const dnl_conv_problem *p)
{
    return dnl_abs(p->weights_input) > dnl_abs(p->axis[DNL_X].tap_stride);
}

/* The sums are then [input][tap][output], and dense weights are their plain transpose. */
static inline bool dnl_sums_go_by_input(const dnl_gradient *g)
{
    return !g->swapped && g->terms.k == g->inputs && dnl_weights_go_by_input(&g->base.problem);
}

/* The bytes in the sums from one tap to the next, along an axis. */
DNL_COLD static int64_t dnl_tap_bytes(const dnl_gradient *g, int axis)
{
    int64_t steps = g->terms.packed[axis];
    return steps < g->terms.k ? steps * g->step_bytes : steps / g->terms.k * g->term_bytes;
}

/* Lays out a box of diff_dst, and the sums, with `channels` outputs for each of `groups` groups. */
DNL_COLD static void dnl_lay_out_gradient(const dnl_setup *s, dnl_gradient *g, int64_t channels,
                                          int64_t groups)
{
    dnl_convolver *c = &g->base;
    const dnl_conv_problem *p = &c->problem;
    const dnl_conv_patch *patch = &c->patch;
    int64_t lanes = s->backend->lanes, steps = g->terms.k * dnl_input_blocks(g);
    int64_t row = 4 * dnl_round_up(g->swapped ? steps : channels, lanes);
    row = row % 1024 ? row : dnl_odd_lines(row);
    bool by_input = dnl_sums_go_by_input(g);
    g->step_bytes = g->swapped ? 4 : by_input ? g->terms.count * row : row;
    g->term_bytes = g->swapped || by_input ? row : steps * row;
    g->bias_offset = g->terms.count * (g->swapped ? 1 : steps) * row;
    g->output_bytes = g->swapped ? g->bias_offset + 4 * lanes : 4;
    g->group_bytes = g->swapped ? channels * g->output_bytes : g->bias_offset + row;
    g->split_bytes = groups * g->group_bytes;
    g->cycles_a_split = (double)g->split_bytes / 16;

    if (g->diff_in_place) {
        g->diff_channel = p->channel.stride[DNL_SLOT_DST];
        g->diff_pixel = p->pixel[DNL_X].stride[DNL_SLOT_DST];
        g->diff_row = p->pixel[DNL_Y].stride[DNL_SLOT_DST];
        g->diff_plane = dnl_plane_dim(p)->stride[DNL_SLOT_DST];
        return;
    }
    g->diff_channel = 4;
    g->diff_pixel = 4 * dnl_round_up(dnl_min(patch->groups, p->groups) * c->outputs, lanes);
    g->diff_row = patch->width * g->diff_pixel;
    g->diff_plane = patch->paired ? 0 : patch->rows * g->diff_row;
    c->scratch_bytes =
        (patch->planes - 1) * g->diff_plane + patch->rows * g->diff_row + DNL_CACHE_LINE;
}

/* The ways for the direct method to come by src. */
typedef enum dnl_src_way {
    DNL_SRC_IN_PATCH,
    DNL_SRC_IN_PLACE,
    /* One tap at a time, and many inputs by blocks, or else a patch could hold only a few pixels.
     */
    DNL_SRC_BY_TAPS,
    /* With few inputs, a tile gets more of them if the taps lie side by side: the patch has only
     * one group, and perhaps folds. */
    DNL_SRC_BY_GROUPS,
    DNL_SRC_FOLDING_X,
    DNL_SRC_FOLDING_ALL,
    DNL_SRC_WAYS
} dnl_src_way;

/* Chooses the box and the terms. Returns false if the way does not suit. */
DNL_COLD static bool dnl_size_gradient_box(const dnl_backend *backend, dnl_src_way way,
                                           dnl_gradient *g)
{
    enum { BLOCK = 128, FEW_INPUTS = 16 };
    const dnl_conv_problem *p = &g->base.problem;
    const dnl_axis *y = &p->axis[DNL_Y];
    dnl_conv_patch *patch = &g->base.patch;

    patch->groups = way >= DNL_SRC_BY_GROUPS ? 1 : dnl_groups_in_box(p, backend->lanes);
    patch->channels = patch->groups * p->inputs;
    if (p->inputs < FEW_INPUTS ? way == DNL_SRC_BY_TAPS : way >= DNL_SRC_BY_GROUPS)
        return false;

    if (way == DNL_SRC_BY_TAPS && p->groups == 1 && p->inputs > BLOCK) {
        patch->groups = patch->channels = g->inputs =
            dnl_even_block(p->inputs, BLOCK, backend->lanes);
        g->source.groups = p->inputs;
        g->source.inputs = 1;
    }
    dnl_size_patch(backend->cpu, p, DNL_GRADIENT_WIDTH, 1, patch);
    patch->folded[DNL_X] |= way >= DNL_SRC_FOLDING_X;
    patch->folded[DNL_Y] |= way == DNL_SRC_FOLDING_ALL;
    /* A box of diff_dst is read for every tap, so it is kept small, but for a tall halo. */
    int64_t rows =
        DNL_GRADIENT_PIXELS * (patch->folded[DNL_Y] ? 1 : dnl_min(y->dilation, 4)) / patch->width;
    patch->rows =
        dnl_even_block(y->out, way == DNL_SRC_IN_PLACE ? rows : dnl_min(patch->rows, rows), 1);
    dnl_lay_out_patch(patch, p, 1);
    if (way >= DNL_SRC_FOLDING_X && patch->bytes > backend->cpu->l2_bytes / 4)
        return false;
    dnl_stack_planes(backend->cpu, p, patch);
    if (way == DNL_SRC_IN_PLACE) {
        for (int i = 0; i < DNL_AXES; i++)
            if (!dnl_meets_no_padding(&p->axis[i]))
                return false;
        if (p->src_type != DNL_F32 || p->dynamic_width || p->inputs == 0 ||
            (g->swapped && p->src_channel != 4))
            return false;
        dnl_read_src_in_place(g);
    }
    g->terms = dnl_order_terms(patch, p, g->inputs);
    if (way == DNL_SRC_BY_TAPS)
        dnl_separate_taps(g);
    return true;
}

/* The tile for a box's product of so many steps of a term, and outputs. */
DNL_COLD static dnl_tile dnl_gradient_tile(const dnl_backend *backend, const dnl_gradient *g,
                                           int64_t steps, int64_t outputs)
{
    const dnl_conv_patch *patch = &g->base.patch;
    dnl_product product =
        dnl_product_of(DNL_METHOD_BROADCAST, patch->type, patch->type, g->swapped ? outputs : steps,
                       g->swapped ? steps : outputs, patch->planes * patch->rows * patch->width);
    product.most_rows = (int)dnl_rows_in_l1(
        g->swapped ? g->base.problem.channel.stride[DNL_SLOT_DST] : patch->channel);
    dnl_tile tile;
    DNL_CLEAR(tile);
    backend->tile(backend, &product, &tile);
    return tile;
}

/* The two dimensions of a row of diff_dst, as it is staged. */
DNL_COLD static void dnl_diff_row_dims(const dnl_gradient *g, dnl_dim *pixels, dnl_dim *channels)
{
    const dnl_convolver *c = &g->base;
    const dnl_conv_problem *p = &c->problem;
    *pixels = dnl_copy_dim(c->patch.width, p->pixel[DNL_X].stride[DNL_SLOT_DST], g->diff_pixel);
    int64_t groups = dnl_min(c->patch.groups, p->groups);
    /* Of several groups it has all the outputs, or one each. */
    *channels = dnl_copy_dim(
        groups * c->outputs,
        p->channel.stride[DNL_SLOT_DST] * (groups > 1 ? p->outputs / c->outputs : 1), 4);
}

/* What staging one plane of a block of diff_dst costs. */
DNL_COLD static double dnl_diff_cycles(const dnl_backend *backend, const dnl_gradient *g)
{
    dnl_dim pixels, channels;
    dnl_diff_row_dims(g, &pixels, &channels);
    return g->diff_in_place ? 0
                            : (double)g->base.patch.rows *
                                  dnl_row_cycles(backend, &pixels, &channels,
                                                 dnl_type_size(g->base.problem.dst_type), 4);
}

DNL_COLD static double dnl_direct_gradient_cycles(const dnl_backend *backend, const dnl_gradient *g)
{
    const double call = 40, line = 2, delivering = 4, straddling = 0.5, crowding = 1.2;
    const dnl_convolver *c = &g->base;
    const dnl_conv_problem *p = &c->problem;
    const dnl_conv_patch *patch = &c->patch;
    int64_t rows = g->swapped ? p->outputs : g->terms.k,
            cols = g->swapped ? g->terms.k : p->outputs;
    int64_t lines = patch->planes * patch->rows, blocks = dnl_div_up(p->outputs, c->outputs);
    double vectors = (double)dnl_div_up(cols, backend->lanes),
           row_tiles = (double)dnl_div_up(rows, c->tile.mr);
    double term = c->tile.cycles + call * (double)blocks + (double)rows * vectors +
                  line * (double)(lines * dnl_div_up(cols, c->tile.nr)) * row_tiles;
    if ((g->swapped ? patch->output[DNL_X] : g->diff_pixel) % (4 * backend->lanes))
        term += straddling * (double)(lines * patch->width) * row_tiles * vectors;
    if (g->src_in_place && dnl_rows_in_l1(patch->output[DNL_X]) < lines * patch->width / 2)
        term *= crowding;

    int64_t groups = dnl_min(patch->groups, p->groups);
    double plane =
        (double)groups *
        ((double)g->terms.count * term + dnl_gradient_tile(backend, g, 1, p->outputs).cycles) /
        (double)patch->planes;
    plane += (double)blocks * dnl_diff_cycles(backend, g);
    if (!g->src_in_place)
        plane += (double)dnl_div_up(blocks, g->blocks_a_task) *
                 dnl_patch_cycles(backend, patch, &g->source);
    double sums = (double)(4 * g->terms.k * g->terms.count * c->outputs);
    if (sums > (double)backend->cpu->l2_bytes / 2)
        plane += dnl_stream_cycles(backend->cpu, sums) * (double)blocks / (double)patch->planes;
    /* Otherwise the taps alone are the lanes of the transposition that delivers the sums. */

    double delivery = dnl_sums_go_by_input(g) || !dnl_weights_go_by_input(p)
                          ? 0
                          : delivering * (double)(p->groups * p->inputs * p->outputs);
    return dnl_box_count(patch, &g->source) * plane + delivery;
}

DNL_COLD static bool dnl_plan_gradient_way(const dnl_setup *s, const dnl_conv_problem *p,
                                           dnl_src_way way, bool swapped, dnl_gradient *g)
{
    enum { SWAPPED_OUTPUTS = 64, COMPACT_PIXEL = 256, OFTEN = 256 };
    const dnl_backend *backend = s->backend;
    dnl_convolver *c = &g->base;
    dnl_conv_patch *patch = &c->patch;
    DNL_CLEAR(*g);
    dnl_start_gradient(g, p);
    c->name = swapped ? "direct on inputs" : "direct";
    g->add_box = dnl_add_box_directly;
    g->swapped = swapped;
    dnl_product product = dnl_product_of(DNL_METHOD_BROADCAST, p->src_type, p->dst_type,
                                         DNL_GRADIENT_WIDTH, p->outputs, 2);
    backend->tile(backend, &product, &c->tile);
    patch->paired = c->tile.format.group == 2 && dnl_plane_dim(p)->size > 1;
    patch->planes = 1 + patch->paired;
    patch->type = patch->paired ? c->tile.format.a : DNL_F32;
    if ((swapped && (p->outputs > SWAPPED_OUTPUTS || p->inputs == 0)) ||
        !dnl_size_gradient_box(backend, way, g))
        return false;

    int64_t steps = g->terms.k * g->terms.count;
    c->tile = dnl_gradient_tile(backend, g, dnl_max(g->terms.k, 1), p->outputs);
    c->outputs = swapped || dnl_min(patch->groups, p->groups) > 1 ? p->outputs
                                                                  : dnl_min(p->outputs, c->tile.nr);
    g->blocks_a_task =
        dnl_even_block(dnl_div_up(p->outputs, c->outputs),
                       backend->cpu->l2_bytes / 2 / (4 * (steps + 1) * c->outputs), 1);
    /* A copy of diff_dst is aligned and compact, which repays it if it is read often enough. */
    int64_t pixel = p->pixel[DNL_X].stride[DNL_SLOT_DST];
    g->diff_in_place =
        p->dst_type == DNL_F32 && !patch->paired &&

        (swapped || (p->channel.stride[DNL_SLOT_DST] == 4 &&
                     steps <= (dnl_abs(pixel) <= COMPACT_PIXEL ? OFTEN : OFTEN / 8)));
    dnl_lay_out_gradient(s, g, p->outputs, p->groups);
    c->cycles = dnl_direct_gradient_cycles(backend, g);
    return true;
}

/* `other` is room to work in. */
DNL_COLD static void dnl_plan_direct_gradient(const dnl_setup *s, const dnl_conv_problem *p,
                                              dnl_gradient *g, dnl_gradient *other)
{
    dnl_plan_gradient_way(s, p, DNL_SRC_IN_PATCH, false, g);
    for (int i = 1; i < 2 * DNL_SRC_WAYS; i++)
        if (dnl_plan_gradient_way(s, p, (dnl_src_way)(i / 2), i % 2, other) &&
            other->base.cycles < g->base.cycles)
            *g = *other;

    dnl_convolver *c = &g->base;
    c->far_images = c->patch.planes == 1 && dnl_input_blocks(g) == 1 && p->inputs > 0 &&
                    dnl_image_bytes(s, p) > 2 * (double)s->backend->cpu->l2_bytes;
}

/* ---- Building -------------------------------------------------------------------------------- */

/* A kernel that adds products over pixels to the sums in the partial slot. */
DNL_COLD static void dnl_describe_pixel_sum(const dnl_tile *tile, int64_t rows, int64_t cols,
                                            const dnl_program *program, dnl_kernel_desc *desc)
{
    dnl_dim down = dnl_copy_dim(rows, 0, 0), across = dnl_copy_dim(cols, 0, 0);
    dnl_describe_kernel(desc, DNL_METHOD_BROADCAST, &down, &across, program);
    dnl_use_tile(desc, tile);
    desc->b_panel = 4 * (int64_t)tile->nr;
    desc->row_counts = DNL_ROWS_EXACT;
    desc->resumes = desc->output_is_near = true;
}

DNL_COLD static const dnl_pair *dnl_list_box_lines(dnl_setup *s, const dnl_gradient *g,
                                                   bool for_bias)
{
    const dnl_conv_patch *patch = &g->base.patch;
    bool dynamic = g->base.problem.dynamic_width;
    int64_t rows = dynamic ? patch->width : dnl_min(patch->rows, g->base.problem.axis[DNL_Y].out);
    dnl_pair *pairs = (dnl_pair *)dnl_keep(s, (size_t)(patch->planes * rows) * sizeof *pairs);
    for (int64_t i = 0; pairs && i < patch->planes * rows; i++) {
        int64_t src = i / rows * patch->plane + i % rows * patch->output[dynamic ? DNL_X : DNL_Y];
        int64_t diff =
            i / rows * g->diff_plane + i % rows * (dynamic ? g->diff_pixel : g->diff_row);
        src = for_bias ? 0 : src;
        pairs[i].a = (const void *)(uintptr_t)(g->swapped ? diff : src);
        pairs[i].b = (const void *)(uintptr_t)(g->swapped ? src : diff);
    }
    return pairs;
}

/* The kernels for the weights, or for the bias, whose src is all ones. */
DNL_COLD static void dnl_build_direct_gradient(dnl_setup *s, dnl_gradient *g, bool for_bias)
{
    const dnl_convolver *c = &g->base;
    const dnl_conv_problem *p = &c->problem;
    int64_t steps = for_bias ? 1 : g->terms.k, step = for_bias ? 0 : g->terms.k_stride,
            pixel = for_bias ? 0 : c->patch.output[DNL_X];
    dnl_tile tile = for_bias ? dnl_gradient_tile(s->backend, g, 1, c->outputs) : c->tile;
    const dnl_layout layouts[2][3] = {
        {{step, pixel, false}, {g->diff_pixel, 4, !g->diff_in_place}, {g->step_bytes, 4, true}},
        {{g->diff_channel, g->diff_pixel, false},
         {pixel, 4, !g->src_in_place && !for_bias},
         {g->output_bytes, 4, true}}};
    dnl_program program = dnl_raw_store_program(s, DNL_SLOT_PARTIAL);
    dnl_kernel_desc desc;
    dnl_describe_pixel_sum(&tile, g->swapped ? c->outputs : steps, g->swapped ? steps : c->outputs,
                           &program, &desc);
    memcpy(desc.layout, layouts[g->swapped], sizeof layouts[0]);
    desc.batch = DNL_BATCH_LIST;
    if (c->far_images && !for_bias)
        desc.prefetch_rate =
            1.2 * dnl_bytes_a_pixel(p) / (double)p->outputs / (double)(steps * g->terms.count);
    g->lines[for_bias] = dnl_list_box_lines(s, g, for_bias);
    for (int last = 0; last < 2 && steps > 0; last++) {
        int64_t width = last ? p->axis[DNL_X].out % c->patch.width : c->patch.width;
        desc.k = (p->dynamic_width ? !last : width) * desc.format.group;
        if (desc.k > 0)
            dnl_build_full_and_last(s, &desc, g->swapped ? steps : p->outputs,
                                    g->kernels[for_bias][last]);
    }
}

DNL_COLD static void dnl_build_diff_movers(dnl_setup *s, dnl_gradient *g)
{
    const dnl_convolver *c = &g->base;
    const dnl_conv_problem *p = &c->problem;
    dnl_row_dim pixels, channels;
    dnl_diff_row_dims(g, &pixels.dim, &channels.dim);
    pixels.widths = dnl_block_widths(p->axis[DNL_X].out, c->patch.width, p->dynamic_width);
    channels.widths = dnl_block_widths(
        dnl_min(c->patch.groups, p->groups) > 1 ? p->groups * c->outputs : p->outputs,
        channels.dim.size, false);
    dnl_build_patch_movers(s, &c->patch, p->dst_type, &pixels, &channels, g->diff_movers);
}

DNL_COLD static void dnl_add_other_splits(dnl_program *p, dnl_value sum, const void *gradient)
{
    const dnl_gradient *g = (const dnl_gradient *)gradient;
    for (int64_t split = 1; split < g->splits; split++) {
        dnl_place place = {DNL_SLOT_A, DNL_F32, split * g->split_bytes};
        sum = dnl_lane_add(p, sum, dnl_lane_load(p, place));
    }
    dnl_lane_store(p, dnl_place_of(DNL_SLOT_DST, DNL_F32), sum);
}

/* Chooses the splits from the shape, and then makes the tasks narrow enough to go round. */
DNL_COLD static void dnl_share_gradient(dnl_gradient *g)
{
    enum { TASKS = 16 };
    const double shortest_split = 30000;
    const dnl_convolver *c = &g->base;

    int64_t groups = dnl_div_up(c->problem.groups, c->patch.groups) * dnl_input_blocks(g);
    int64_t blocks = dnl_div_up(c->problem.outputs, c->outputs);
    double boxes = dnl_box_count(&c->patch, &g->source) /
                   (double)(c->patch.planes * dnl_div_up(g->source.groups, c->patch.groups));
    for (g->splits = 1; blocks * groups * g->splits < TASKS && (double)g->splits < boxes;
         g->splits *= 2) {
        double work_to_overhead =
            blocks * groups * g->splits > 1 ? 24 : 6; /* a second task is worth most */
        if (c->cycles < 2 * (double)g->splits *
                            dnl_larger(shortest_split, work_to_overhead * g->cycles_a_split))
            break;
    }
    while (g->blocks_a_task > 1 && g->splits * dnl_tasks_a_split(g) % c->workers != 0 &&
           g->splits * dnl_tasks_a_split(g) < (int64_t)2 * DNL_TASKS_A_WORKER * c->workers)
        g->blocks_a_task = dnl_even_block(blocks, g->blocks_a_task - 1, 1);
}

/* Adds the stages of a method that has built its own kernels. They leave the total of the sums in
 * the first split. */
DNL_COLD static void dnl_add_gradient_stages(dnl_setup *s, dnl_gradient *g)
{
    dnl_convolver *c = &g->base;
    dnl_share_gradient(g);
    g->tasks_a_split = dnl_tasks_a_split(g);
    g->offsets = dnl_list_terms(s, &g->terms, false, 0);
    g->sums_slot = dnl_add_intermediate(s, g->splits * g->split_bytes, false);
    if (!g->diff_in_place)
        dnl_build_diff_movers(s, g);
    if (!g->src_in_place)
        dnl_build_patch(s, &c->patch, &g->source, c->whole_boxes);
    dnl_add_stage(s, dnl_run_gradient, g, DNL_NO_SLOT, c->workers * dnl_conv_worker_bytes(c));

    dnl_space all;
    all.rank = 1;
    all.dim[0] = dnl_copy_dim(g->splits > 1 ? g->split_bytes / 4 : 0, 4, 4);
    dnl_route in_place = {g->sums_slot, g->sums_slot, g->sums_slot, DNL_SLOT_FREE, DNL_NO_SLOT};
    dnl_map_program adding = {DNL_F32, dnl_add_other_splits, g};
    dnl_add_mapper(s, &all, in_place, adding);
}

DNL_COLD static void dnl_report_gradient(dnl_info *info, const dnl_gradient *g)
{
    const dnl_convolver *c = &g->base;
    info->algorithm = c->name;
    info->mr = c->tile.mr;
    info->nr = c->tile.nr;
    info->mc = g->terms.k;
    info->nc = dnl_min(c->patch.groups, c->problem.groups) * c->outputs;
    info->kc = c->patch.planes * c->patch.rows * c->patch.width;
    info->splits = (int)g->splits;
    info->tasks = g->splits * dnl_tasks_a_split(g);
}

#endif

/* ================================================================================================
 * src/ops/conv/gradient_depthwise.h
 * ============================================================================================= */

/* The gradient of a depthwise convolution's weights. As in its forward pass the kernel is a lane
 * program, with channels in the lanes. It takes a piece of a row at a time, and keeps the sums of
 * as many taps in registers as will fit.
 *
 * Groups of a few channels are taken likewise, one input and one output at a time.
 *
 * A channels-last src is read in place. The pieces at the ends of a row then have kernels of their
 * own, and each row of taps has a slot, which may point at a row of zeros instead. */
#ifndef DNL_OPS_CONV_GRADIENT_DEPTHWISE_H
#define DNL_OPS_CONV_GRADIENT_DEPTHWISE_H

/* A row is cut into equal pieces, but for the last. With a dynamic width that is a single pixel,
 * and is repeated. */
enum { DNL_FIRST_PIECE, DNL_INNER_PIECE, DNL_LAST_PIECE, DNL_PIECE_KINDS };

typedef struct dnl_depthwise_gradient {
    dnl_gradient base;
    int taps_a_call, taps_a_row; /* a call takes whole rows of them, or just one */
    int64_t piece, last_piece;   /* widths */
    const char *zeros;
    dnl_kernel kernels[DNL_PIECE_KINDS][2]; /* [the last channels] */
} dnl_depthwise_gradient;

/* Adds one row of a box. The call has a slot for each row of taps, and those in `blank` stay. */
static void dnl_add_pieces(const dnl_depthwise_gradient *d, const dnl_box *box, int slots,
                           unsigned blank, dnl_call *call)
{
    const dnl_convolver *c = &d->base.base;
    int64_t end = box->x + box->width;
    int64_t inner_end = c->problem.dynamic_width ? end : c->problem.axis[DNL_X].out - d->last_piece;
    for (int64_t x = box->x; x < end;) {
        int kind = x + d->piece > inner_end         ? DNL_LAST_PIECE
                   : x == 0 && d->base.src_in_place ? DNL_FIRST_PIECE
                                                    : DNL_INNER_PIECE;
        int64_t width = kind == DNL_LAST_PIECE ? d->last_piece : d->piece;
        dnl_call_kernel(&d->kernels[kind][box->groups < c->patch.groups], call);
        x += width;
        width = x < end ? width : 0;
        call->slot[DNL_SLOT_B] += width * d->base.diff_pixel;
        for (int i = 0; i < slots; i++)
            call->slot[DNL_SLOT_FREE + i] += blank >> i & 1 ? 0 : width * c->patch.output[DNL_X];
    }
}

/* Every call sums diff_dst for the bias too, but only the first keeps that. */
static void dnl_add_depthwise_box(const dnl_gradient *g, const dnl_gradient_block *block)
{
    const dnl_depthwise_gradient *d = (const dnl_depthwise_gradient *)g;
    const dnl_conv_patch *patch = &g->base.patch;
    const dnl_axis *y = &g->base.problem.axis[DNL_Y], *x = &g->base.problem.axis[DNL_X];
    int64_t taps = dnl_conv_taps(&g->base.problem), pad = g->src_in_place ? y->pad : 0;
    int slots = d->taps_a_call / d->taps_a_row;
    char *unwanted = block->scratch + g->base.scratch_bytes - 4 * patch->channels;
    dnl_call call;
    call.rows = 1;
    for (int64_t tap = 0; block->first && tap <= taps; tap++)
        memset(block->sums + tap * g->term_bytes, 0, (size_t)(4 * patch->channels));
    for (int64_t tap = 0; tap < taps; tap += d->taps_a_call) {
        int64_t offsets[DNL_MAX_ROW_TAPS], tops[DNL_MAX_ROW_TAPS];
        for (int i = 0; i < slots; i++) {
            int64_t first = tap + (int64_t)i * d->taps_a_row;
            offsets[i] = dnl_term_offset(g, first) - pad * y->src_stride;
            tops[i] = first / x->taps % y->taps * y->dilation - pad;
        }
        call.slot[DNL_SLOT_DST] = block->sums + tap * g->term_bytes;
        call.slot[DNL_SLOT_PARTIAL] = tap == 0 ? block->sums + g->bias_offset : unwanted;
        for (int64_t plane = 0, row = 0; plane < block->box.planes;) {
            unsigned blank = 0;
            for (int i = 0; i < slots; i++) {
                int64_t at = tops[i] + (block->box.y + row) * y->stride;
                bool outside = g->src_in_place && (at < 0 || at >= y->in);
                blank |= (unsigned)outside << i;
                call.slot[DNL_SLOT_FREE + i] =
                    (char *)(outside ? d->zeros
                                     : block->patch + (offsets[i] + plane * patch->plane +
                                                       row * patch->output[DNL_Y]));
            }
            call.slot[DNL_SLOT_B] = (char *)block->diff + plane * g->diff_plane + row * g->diff_row;
            dnl_add_pieces(d, &block->box, slots, blank, &call);
            row = row + 1 < block->box.rows ? row + 1 : 0;
            plane += row == 0;
        }
    }
}

/* The bytes of src that a piece spans. */
static inline double dnl_piece_span(const dnl_depthwise_gradient *d)
{
    const dnl_axis *x = &d->base.base.problem.axis[DNL_X];
    return (double)(dnl_patch_extent(x, false, d->piece) + x->pad) * (double)x->src_stride +
           (double)(4 * d->base.base.patch.channels);
}

/* Only the pieces at the ends of a row may meet padding, the row of zeros must be short, and no row
 * may lie so far outside the image that its offset overflows. */
DNL_COLD static bool dnl_gradient_reads_in_place(const dnl_cpu *cpu,
                                                 const dnl_depthwise_gradient *d)
{
    const dnl_conv_problem *p = &d->base.source;
    const dnl_axis *y = &p->axis[DNL_Y], *x = &p->axis[DNL_X];
    int64_t inner = x->out - d->last_piece;
    return p->src_channel == dnl_type_size(p->src_type) && !dnl_is_fp8(p->src_type) &&
           !p->dynamic_width && d->taps_a_row == x->taps && x->src_stride > 0 && x->in > 0 &&
           dnl_patch_extent(y, false, y->out) <= 4 * y->in &&
           dnl_meets_no_padding(&p->axis[DNL_Z]) &&
           (inner == 0 || (x->pad <= d->piece * x->stride &&
                           dnl_patch_extent(x, false, inner) - x->pad <= x->in)) &&
           dnl_piece_span(d) <= (double)cpu->l2_bytes / 2;
}

DNL_COLD static void dnl_plan_depthwise_gradient(const dnl_setup *s, const dnl_conv_problem *whole,
                                                 dnl_depthwise_gradient *d)
{
    enum { WIDEST_PIECE = 32, LARGE_PLANE = 128, TALLEST = 32 };

    dnl_gradient *g = &d->base;
    dnl_convolver *c = &g->base;
    dnl_conv_patch *patch = &c->patch;
    DNL_CLEAR(*d);
    dnl_start_gradient(g, whole);
    g->source.inputs = g->inputs = 1;
    g->source.src_channel *= whole->inputs;
    const dnl_conv_problem *p = &g->source;
    const dnl_axis *x = &p->axis[DNL_X];
    int64_t lanes = s->backend->lanes, taps = dnl_conv_taps(p), row = x->taps;
    c->name = "depthwise";
    g->blocks_a_task = p->outputs;
    c->outputs = c->tile.mr = 1;
    c->tile.nr = (int)lanes;
    g->add_box = dnl_add_depthwise_box;
    patch->type = DNL_F32;
    /* From memory, whole pixels and short pieces read a channels-last image most nearly in order.
     */
    bool channels_last = p->src_channel == dnl_type_size(p->src_type),
         streams = channels_last && dnl_waits_for_memory(p, (int)lanes);
    int64_t vectors = streams                                                    ? 32
                      : channels_last || p->axis[DNL_Y].in * x->in < LARGE_PLANE ? 8
                                                                                 : 4;
    patch->groups = dnl_even_block(p->groups, vectors * lanes, lanes);
    patch->channels = dnl_round_up(patch->groups, lanes);
    dnl_size_patch(s->backend->cpu, p, DNL_GRADIENT_WIDTH, 1, patch);
    g->terms = dnl_order_terms(patch, p, p->inputs);

    /* Beside the sums there are the bias's, an input, and a row's worth of diff_dst. */
    int64_t room = dnl_min(s->backend->live_values - 2 - row, DNL_MAX_ROW_TAPS);
    d->taps_a_row = g->terms.packed[DNL_X] != 1 || row > room ? 1 : (int)row;
    d->taps_a_call = d->taps_a_row == row && taps <= room ? (int)taps : d->taps_a_row;
    int64_t steps = d->taps_a_call * (p->src_type == DNL_F32 ? 2 : 4) + 6;
    d->piece = dnl_even_block(
        patch->width, dnl_min(streams ? WIDEST_PIECE / 4 : WIDEST_PIECE, DNL_MAX_STEPS / steps - 2),
        1);
    d->last_piece = p->dynamic_width ? 1 : (x->out - 1) % d->piece + 1;
    patch->width = dnl_min(dnl_round_up(patch->width, d->piece), x->out);
    dnl_lay_out_patch(patch, p, 1);
    bool in_place = dnl_gradient_reads_in_place(s->backend->cpu, d);
    if (in_place) {
        patch->rows = dnl_even_block(p->axis[DNL_Y].out, TALLEST, 1);
        dnl_stack_planes(s->backend->cpu, p, patch);
        dnl_read_src_in_place(g);
    }
    g->terms = dnl_order_terms(patch, p, 1);
    dnl_separate_taps(g);
    g->diff_in_place = p->channel.stride[DNL_SLOT_DST] == dnl_type_size(p->dst_type) &&
                       p->outputs == 1 && !dnl_is_fp8(p->dst_type);
    dnl_lay_out_gradient(
        s, g, dnl_round_up(p->groups, patch->groups) + patch->channels - patch->groups, 1);
    c->scratch_bytes += 4 * patch->channels;

    /* The sums are [input][output][tap, and one more for the bias][group]. */
    g->term_bytes = g->split_bytes - g->bias_offset;
    g->bias_offset = taps * g->term_bytes;
    g->output_bytes = g->bias_offset + g->term_bytes;
    g->step_bytes = p->outputs * g->output_bytes;
    g->split_bytes = whole->inputs * g->step_bytes;
    g->group_bytes = 4;
    g->cycles_a_split *= (double)(whole->inputs * p->outputs);

    double box = (double)(patch->rows * patch->width * patch->channels) / (double)lanes;
    const double tap = 0.7, pixel = 6; /* cycles for each vector */
    double output = box * (tap * (double)taps + pixel) + dnl_diff_cycles(s->backend, g);
    c->cycles =
        dnl_box_count(patch, p) * (double)whole->inputs *
        ((double)p->outputs * output + (in_place ? 0 : dnl_patch_cycles(s->backend, patch, p)));
}

/* Goes through the inputs of the pixels from `start` on, from left to right. Neighbouring pixels
 * share those that they have in common, if the taps lie side by side. */
DNL_COLD static void dnl_write_gradient_piece(dnl_program *p, const dnl_depthwise_gradient *d,
                                              const dnl_type types[2], int64_t start, int64_t width)
{
    const dnl_gradient *g = &d->base;
    const dnl_conv_patch *patch = &g->base.patch;
    const dnl_axis *axis = &g->base.problem.axis[DNL_X];
    int taps = d->taps_a_call, row = d->taps_a_row;
    bool shares = patch->tap[DNL_X] == patch->element[DNL_X] && !patch->folded[DNL_X];
    int64_t stride = shares ? dnl_min(axis->stride, row) : row,
            pad = g->src_in_place ? axis->pad : 0;
    dnl_series weights = {DNL_SLOT_DST, 0, g->term_bytes}, bias = {DNL_SLOT_PARTIAL, 0, 0};
    dnl_value sums[DNL_MAX_ROW_TAPS], diffs[DNL_MAX_ROW_TAPS], total = dnl_load_item(p, bias, 0);
    for (int tap = 0; tap < taps; tap++)
        sums[tap] = dnl_load_item(p, weights, tap);

    for (int64_t column = 0; column < (width - 1) * stride + row; column++) {
        int64_t newest = dnl_min(column / stride, width - 1), tap = column - newest * stride;
        if (tap == 0) {
            dnl_place place = {DNL_SLOT_B, types[1], newest * g->diff_pixel};
            diffs[newest % row] = dnl_lane_widen(p, types[1], dnl_lane_load(p, place));
            total = dnl_lane_add(p, total, diffs[newest % row]);
        }
        int64_t at = (start + newest) * axis->stride + tap * axis->dilation - pad;
        for (int first = 0; first < taps; first += row) {
            dnl_place place = {DNL_SLOT_FREE + first / row, types[0],
                               newest * patch->output[DNL_X] + tap * patch->tap[DNL_X] -
                                   pad * axis->src_stride};
            dnl_value input = g->src_in_place && (at < 0 || at >= axis->in)
                                  ? dnl_lane_float(p, 0)
                                  : dnl_lane_widen(p, types[0], dnl_lane_load(p, place));
            for (int64_t x = newest; x >= 0 && column - x * stride < row; x--) {
                dnl_value *sum = &sums[first + column - x * stride];
                *sum = dnl_lane_fma(p, diffs[x % row], input, *sum);
            }
        }
    }
    dnl_store_item(p, bias, 0, total);
    for (int tap = 0; tap < taps; tap++)
        dnl_store_item(p, weights, tap, sums[tap]);
}

DNL_COLD static void dnl_build_depthwise_gradient(dnl_setup *s, dnl_depthwise_gradient *d)
{
    const dnl_gradient *g = &d->base;
    const dnl_conv_problem *p = &g->base.problem;
    const dnl_axis *x = &p->axis[DNL_X];
    const dnl_type types[] = {g->src_in_place ? p->src_type : DNL_F32,
                              g->diff_in_place ? p->dst_type : DNL_F32};
    if (g->src_in_place && !dnl_meets_no_padding(&p->axis[DNL_Y])) {

        const char *zeros = (const char *)dnl_keep(s, (size_t)dnl_piece_span(d));
        d->zeros = zeros ? zeros + x->pad * x->src_stride : NULL;
    }
    dnl_dim row = dnl_copy_dim(1, 0, 0), channels = dnl_copy_dim(g->base.patch.groups, 0, 4);
    channels.stride[DNL_SLOT_B] = dnl_type_size(types[1]);
    channels.stride[DNL_SLOT_PARTIAL] = 4;
    int64_t last = x->out - d->last_piece, first_inner = g->src_in_place ? d->piece : 0;
    for (int kind = 0; kind < DNL_PIECE_KINDS; kind++) {
        int64_t start = kind == DNL_LAST_PIECE ? last : kind == DNL_INNER_PIECE ? first_inner : 0;
        if (kind == DNL_FIRST_PIECE ? !g->src_in_place || last == 0
                                    : kind == DNL_INNER_PIECE && start >= last && !p->dynamic_width)
            continue;
        dnl_program program = dnl_new_program(s);
        dnl_write_gradient_piece(&program, d, types, start,
                                 kind == DNL_LAST_PIECE ? d->last_piece : d->piece);
        dnl_kernel_desc desc;
        dnl_describe_kernel(&desc, DNL_METHOD_MAP, &row, &channels, &program);
        desc.row_counts = DNL_ROWS_EXACT;
        desc.layout[DNL_SLOT_DST].padded = desc.layout[DNL_SLOT_PARTIAL].padded = true;
        for (int slot = DNL_SLOT_FREE; slot < DNL_MAX_SLOTS; slot++) {
            desc.layout[slot].col = dnl_type_size(types[0]);
            desc.layout[slot].padded = !g->src_in_place;
        }
        dnl_build_full_and_last(s, &desc, p->groups, d->kernels[kind]);
    }
}

#endif

/* ================================================================================================
 * src/ops/conv/gradient_winograd.h
 * ============================================================================================= */

/* The gradient of the weights by Winograd's method, which is the forward one run backward:
 *
 *     patch    --down--> --across--> inputs [point][tile][channel]
 *     diff_dst --down--> --across--> diffs  [point][tile][output]
 *     products [point][channel][output] += inputs * diffs, summed over the tiles
 *
 * Only after a split's last box do the products become taps.
 *
 * A huge value would reach taps that never meet it. So a box takes this way only if, in both
 * tensors, no value is larger than an average channel's total. The rounding error that it spreads
 * is then of the order of the plain sum's own. Any other box is added directly. */
#ifndef DNL_OPS_CONV_GRADIENT_WINOGRAD_H
#define DNL_OPS_CONV_GRADIENT_WINOGRAD_H

/* One of the two tensors. */
typedef struct dnl_gradient_factor {
    dnl_spreading layout;
    int64_t offset; /* of its transform, in a worker's scratch */
    dnl_passes passes;
    dnl_kernel measure;
} dnl_gradient_factor;

typedef struct dnl_winograd_gradient {
    dnl_gradient base;
    dnl_filter y, x;
    int64_t points, tile_rows, tile_cols;
    dnl_gradient_factor inputs, diffs;
    int64_t products, product_plane, between, state; /* in a worker's scratch */
    dnl_kernel multiply[2], to_taps[2];              /* [the last channels] */
} dnl_winograd_gradient;

enum { DNL_MOST_BLOCKS_A_TASK = 32 };

/* What a worker remembers from box to box. */
typedef struct dnl_gradient_state {
    bool has_inputs, has_products[DNL_MOST_BLOCKS_A_TASK];
} dnl_gradient_state;

/* ---- Running --------------------------------------------------------------------------------- */

/* Whether `rows` rows, with that many channels, pass the guard. */
static bool dnl_is_balanced(const dnl_gradient_factor *f, const char *pixels, int64_t rows,
                            int64_t channels, char *temporary)
{
    const uint32_t greatest_total = (127U + 40) << 23; /* 2^40, so that no product overflows */

    const float *totals = (const float *)memset(temporary, 0, (size_t)(2 * f->layout.tile));
    const float *peaks = totals + f->layout.tile / 4;
    dnl_call call;
    call.rows = 1;
    call.slot[DNL_SLOT_DST] = temporary;
    for (int64_t row = 0; row < rows; row++) {
        call.slot[DNL_SLOT_A] = (char *)pixels + row * f->layout.row;
        dnl_call_kernel(&f->measure, &call);
    }
    float total = 0, peak = 0;
    for (int64_t i = 0; i < channels; i++) {
        total += totals[i];
        peak = peaks[i] > peak ? peaks[i] : peak;
    }
    return dnl_float_bits(total) < greatest_total && peak * (float)channels <= total;
}

/* Transforms a box, unless it fails the guard. */
static bool dnl_transform_factor(const dnl_winograd_gradient *w, const dnl_gradient_factor *f,
                                 const dnl_gradient_block *block, const char *pixels,
                                 int64_t channels)
{
    const dnl_spreading *layout = &f->layout;
    int64_t tile_rows = dnl_div_up(block->box.rows, w->y.outputs);
    int64_t height = layout->height + (w->tile_rows - 1) * w->y.outputs; /* of a plane */
    char *between = block->scratch + w->between, *to = block->scratch + f->offset;
    if (!dnl_is_balanced(f, pixels, block->box.planes * height, channels, between))
        return false;
    for (int64_t plane = 0; plane < block->box.planes; plane++)
        for (int64_t row = 0; row < tile_rows; row++, to += w->tile_cols * layout->tile)
            dnl_run_passes(&f->passes, pixels + (plane * height + row * w->y.outputs) * layout->row,
                           between, to, channels);
    return true;
}

static void dnl_multiply_tiles(const dnl_winograd_gradient *w, const dnl_gradient_block *block,
                               char *products, bool first)
{
    dnl_call call;
    call.rows = w->inputs.layout.channels;
    call.count = block->box.planes * dnl_div_up(block->box.rows, w->y.outputs);
    call.a_step = w->tile_cols * w->inputs.layout.tile;
    call.b_step = w->tile_cols * w->diffs.layout.tile;
    call.partials = !first;
    for (int64_t point = 0; point < w->points; point++) {
        call.slot[DNL_SLOT_A] = block->scratch + w->inputs.offset + point * w->inputs.layout.plane;
        call.slot[DNL_SLOT_B] = block->scratch + w->diffs.offset + point * w->diffs.layout.plane;
        call.slot[DNL_SLOT_PARTIAL] = products + point * w->product_plane;
        dnl_call_kernel(&w->multiply[block->outputs < w->base.base.outputs], &call);
    }
}

static void dnl_add_winograd_box(const dnl_gradient *g, const dnl_gradient_block *block)
{
    const dnl_winograd_gradient *w = (const dnl_winograd_gradient *)g;
    dnl_gradient_state *state = (dnl_gradient_state *)(void *)(block->scratch + w->state);
    int64_t index = block->output / g->base.outputs % g->blocks_a_task;
    char *products = block->scratch + w->products + index * w->points * w->product_plane;
    int64_t row = dnl_min(g->step_bytes, g->term_bytes);
    for (int64_t at = 0; block->first && at <= g->bias_offset; at += row)
        memset(block->sums + at, 0, (size_t)(4 * block->outputs));
    if (block->first)
        state->has_products[index] = false;
    if (block->new_patch)
        state->has_inputs =
            dnl_transform_factor(w, &w->inputs, block, block->patch, w->inputs.layout.channels);
    bool safe = state->has_inputs &&
                dnl_transform_factor(w, &w->diffs, block, block->scratch, block->outputs);
    if (safe) {
        dnl_multiply_tiles(w, block, products, !state->has_products[index]);
        state->has_products[index] = true;
    }
    dnl_add_terms(g, block, safe ? g->terms.count : 0, false);

    if (block->last && state->has_products[index]) {
        dnl_call call;
        call.rows = w->inputs.layout.channels;
        call.slot[DNL_SLOT_A] = products;
        call.slot[DNL_SLOT_DST] = block->sums;
        dnl_call_kernel(&w->to_taps[block->outputs < g->base.outputs], &call);
    }
}

/* ---- Planning -------------------------------------------------------------------------------- */

DNL_COLD static bool dnl_plan_gradient_tiles(const dnl_setup *s, dnl_convolver *c,
                                             const int points[2])
{
    enum { WIDEST = 16, TILES = 32, DEEPEST = 1024 };
    const double pass = dnl_cycles_a_pass, staging = 5;
    dnl_winograd_gradient *w = (dnl_winograd_gradient *)c;
    const dnl_conv_problem *p = &c->problem;
    dnl_conv_patch *patch = &c->patch;
    int64_t lanes = s->backend->lanes, l2 = s->backend->cpu->l2_bytes;
    if (!dnl_choose_filters(p, points, &w->y, &w->x, patch) ||
        w->y.dilation * w->x.dilation * w->x.chunks > 1)
        return false;
    int64_t depth = p->inputs * dnl_patch_folds(patch, p);
    int64_t down = dnl_div_up(p->axis[DNL_Y].out, w->y.outputs),
            across = dnl_div_up(p->axis[DNL_X].out, w->x.outputs);

    w->points = (int64_t)points[0] * points[1];
    w->tile_cols = dnl_even_block(across, WIDEST, 1);
    w->tile_rows = dnl_even_block(down, TILES / w->tile_cols, 1);
    patch->planes =
        w->tile_cols == across ? dnl_even_block(dnl_most_planes(p), TILES / (across * down), 1) : 1;
    patch->rows = w->tile_rows * w->y.outputs;
    patch->width = w->tile_cols * w->x.outputs;
    dnl_lay_out_patch(patch, p, 4 * lanes);

    int64_t tiles = patch->planes * w->tile_rows * w->tile_cols;
    /* Splits are dear here, so there are at least two blocks of outputs for workers to share. */
    int64_t most = 3 * l2 / (4 * w->points * depth); /* outputs in a task */
    bool halves = p->outputs > 2 * lanes && p->outputs <= most;
    int64_t half = dnl_block_for_count(p->outputs, 1 + halves, lanes);
    dnl_product product =
        dnl_product_of(DNL_METHOD_BROADCAST, DNL_F32, DNL_F32, depth, half, tiles);
    s->backend->tile(s->backend, &product, &c->tile);
    c->outputs = dnl_min(p->outputs, c->tile.nr);
    w->base.blocks_a_task = dnl_even_block(dnl_div_up(p->outputs, c->outputs),
                                           dnl_min(most / c->outputs, DNL_MOST_BLOCKS_A_TASK), 1);
    double multiplies = c->tile.cycles * (double)dnl_round_up(p->outputs, lanes) /
                        (double)dnl_round_up(half, lanes);
    double in = (double)(dnl_div_up(depth, lanes) *
                         dnl_div_up(p->outputs, w->base.blocks_a_task * c->outputs)),
           out = (double)dnl_div_up(p->outputs, lanes);
    double vector = pass * (double)(w->points + w->y.points * w->x.outputs) +
                    staging * w->y.outputs * w->x.outputs;
    double products =
        (double)(w->points * depth) * out; /* each box reads and writes these vectors */
    double boxes = (double)(p->batch.size * p->groups * p->axis[DNL_Z].out * down *
                            dnl_div_up(across, w->tile_cols)) /
                   (double)(patch->planes * w->tile_rows);
    w->base.cycles_a_split = 8 * products * (double)p->groups;
    c->cycles = boxes * ((double)w->points * multiplies + (double)tiles * (in + out) * vector +
                         2 * products) +
                w->base.cycles_a_split;
    return depth <= DEEPEST;
}

/* Every tap gets a like rounding error, so none may have far fewer pixels to sum than
 * the others. */
DNL_COLD static bool dnl_taps_are_alike(const dnl_axis *axis)
{
    dnl_reach first = dnl_reach_of(axis, true, 0, axis->in, 0, axis->out);
    dnl_reach last = dnl_reach_of(axis, true, axis->taps - 1, axis->in, 0, axis->out);
    return 2 * dnl_min(first.end - first.first, last.end - last.first) >=
           dnl_min(axis->in, axis->out);
}

DNL_COLD static bool dnl_plan_winograd_gradient(const dnl_setup *s, const dnl_conv_problem *p,
                                                dnl_winograd_gradient *w)
{
    dnl_gradient *g = &w->base;
    dnl_convolver *c = &g->base;
    if (!dnl_suits_winograd(p, p->dst_type) || p->outputs < DNL_FEWEST_WINOGRAD_CHANNELS ||
        !dnl_taps_are_alike(&p->axis[DNL_Y]) || !dnl_taps_are_alike(&p->axis[DNL_X]))
        return false;
    DNL_CLEAR(*w);
    dnl_start_gradient(g, p);
    if (!dnl_choose_points(s, c, dnl_plan_gradient_tiles))
        return false;
    c->name = dnl_winograd_name(&w->y, &w->x);
    c->whole_boxes = true;
    g->add_box = dnl_add_winograd_box;
    g->terms = dnl_order_terms(&c->patch, p, p->inputs);
    if (dnl_patch_folds(&c->patch, p) == 1)
        dnl_separate_taps(g);
    double concluding = g->cycles_a_split;
    dnl_lay_out_gradient(s, g, p->outputs, p->groups);
    g->cycles_a_split += concluding / 2; /* unlike the adding of the splits, the workers share it */
    return true;
}

/* ---- Building -------------------------------------------------------------------------------- */

/* Adds a row to each channel's total magnitude, and keeps its largest. */
DNL_COLD static void dnl_build_measure(dnl_setup *s, dnl_gradient_factor *f)
{
    const dnl_spreading *layout = &f->layout;
    dnl_series pixels = {DNL_SLOT_A, 0, layout->pixel}, results = {DNL_SLOT_DST, 0, layout->tile};
    dnl_program program = dnl_new_program(s), *p = &program;
    dnl_value total = dnl_load_item(p, results, 0), peak = dnl_load_item(p, results, 1);
    for (int i = 0; i < layout->width; i++) {
        dnl_value size = dnl_lane_abs(p, dnl_load_item(p, pixels, i));
        total = dnl_lane_add(p, total, size);
        peak = dnl_lane_binary(p, DNL_LANE_IMAX, peak, size);
    }
    dnl_store_item(p, results, 0, total);
    dnl_store_item(p, results, 1, peak);
    dnl_build_map(s, dnl_copy_dim(1, 0, 0), dnl_copy_dim(layout->channels, 4, 4), p, &f->measure);
}

/* `f` has the source's side of its layout. Returns the bytes that it needs between passes. */
static int64_t dnl_build_gradient_factor(dnl_setup *s, dnl_winograd_gradient *w,
                                         dnl_gradient_factor *f)
{
    dnl_convolver *c = &w->base.base;
    dnl_spreading *layout = &f->layout;
    layout->tile = dnl_odd_lines(4 * layout->channels);
    layout->plane = dnl_odd_lines(c->patch.planes * w->tile_rows * w->tile_cols * layout->tile);
    f->offset = dnl_reserve(c, w->points * layout->plane);
    dnl_build_measure(s, f);
    return dnl_max(dnl_build_spreading(s, &w->y, &w->x, layout, &f->passes), 2 * layout->tile);
}

DNL_COLD static void dnl_build_winograd_gradient(dnl_setup *s, dnl_winograd_gradient *w)
{
    dnl_gradient *g = &w->base;
    dnl_convolver *c = &g->base;
    const dnl_conv_patch *patch = &c->patch;
    int64_t depth = c->problem.inputs * dnl_patch_folds(patch, &c->problem);
    dnl_spreading inputs = dnl_spreading_of_patch(patch, &w->y, &w->x, depth);
    dnl_spreading diffs = {dnl_transform_gradients,
                           c->outputs,
                           w->y.outputs,
                           patch->width,
                           g->diff_pixel,
                           g->diff_row,
                           0,
                           0};
    w->inputs.layout = inputs;
    w->diffs.layout = diffs;
    int64_t between = dnl_build_gradient_factor(s, w, &w->inputs);
    w->between = dnl_reserve(c, dnl_max(between, dnl_build_gradient_factor(s, w, &w->diffs)));
    w->product_plane = dnl_odd_lines(depth * g->diff_pixel);
    w->products = dnl_reserve(c, g->blocks_a_task * w->points * w->product_plane);
    w->state = dnl_reserve(c, sizeof(dnl_gradient_state));

    dnl_program program = dnl_raw_store_program(s, DNL_SLOT_PARTIAL);
    dnl_layout a = {4, w->inputs.layout.tile, false}, b = {w->diffs.layout.tile, 4, true},
               products = {g->diff_pixel, 4, true};
    dnl_kernel_desc desc;
    dnl_describe_pixel_sum(&c->tile, depth, c->outputs, &program, &desc);
    desc.batch = DNL_BATCH_STRIDED;
    desc.k = w->tile_cols;
    desc.layout[DNL_SLOT_A] = a;
    desc.layout[DNL_SLOT_B] = b;
    desc.layout[DNL_SLOT_PARTIAL] = products;
    dnl_build_full_and_last(s, &desc, c->problem.outputs, w->multiply);

    program = dnl_new_program(s);
    dnl_series planes = {DNL_SLOT_A, 0, w->product_plane},
               taps = {DNL_SLOT_DST, 0, dnl_tap_bytes(g, DNL_X)};
    dnl_add_to_taps(&program, &w->y, &w->x, planes, taps, dnl_tap_bytes(g, DNL_Y));
    dnl_dim rows = dnl_copy_dim(depth, g->diff_pixel, g->step_bytes),
            cols = dnl_copy_dim(c->outputs, 4, 4);
    dnl_describe_kernel(&desc, DNL_METHOD_MAP, &rows, &cols, &program);
    desc.row_counts = DNL_ROWS_EXACT;
    dnl_build_full_and_last(s, &desc, c->problem.outputs, w->to_taps);
    dnl_build_direct_gradient(s, g, false);
}

#endif

/* ================================================================================================
 * src/ops/conv/scatter.h
 * ============================================================================================= */

/* The adjoint of a convolution, done the way that it is defined: each pixel of src is multiplied by
 * all the taps, and each product is added to the output that it belongs to.
 *
 *     products[pixel][tap][output] = sum over inputs of src[pixel][input] * weights     one product
 *     sums[pixel * stride + tap * dilation - pad] += products[pixel][tap]               a map a tap
 *     dst = epilogue(sums)                                                              a map
 *
 * Beside one convolution for each phase of the strides, this writes dst once and in order, reads
 * live weights where they are, and multiplies no zeros around src. And the taps help a few outputs
 * to fill a register tile. With one input to a group there is nothing to sum, so the adding map
 * multiplies as well.
 *
 * All that happens a window at a time, which fits in cache: some images, some groups, and some
 * slices of the outermost axis. Every window takes the same amount of src, so the last ones
 * overlap those before, and finish only what is new. */
#ifndef DNL_OPS_CONV_SCATTER_H
#define DNL_OPS_CONV_SCATTER_H

/* The loops of a window, after its three axes. It may cut the first two, and one axis. */
enum { DNL_IMAGES = DNL_AXES, DNL_GROUPS, DNL_CHANNELS, DNL_TAPS, DNL_WINDOW_LOOPS };
enum { DNL_CUTS = 3 };

/* The order of a window's buffers, innermost first. */
typedef enum dnl_window_order {
    DNL_PIXELS_INNERMOST,
    DNL_CHANNELS_INNERMOST,
    DNL_TAPS_INNERMOST /* as in PyTorch's weights */
} dnl_window_order;

typedef struct dnl_window_buffer {
    int64_t stride[DNL_WINDOW_LOOPS];
    int64_t offset, bytes; /* in a worker's scratch; it has no bytes if it is the user's tensor */
} dnl_window_buffer;

typedef struct dnl_scatter {
    dnl_conv_problem problem; /* its axes are still the layer's, from dst to src */
    dnl_window_order order;
    int cut[DNL_CUTS];
    /* Along each loop: the size of dst, and how much of dst and of src a window has. */
    int64_t total[DNL_WINDOW_LOOPS], made[DNL_WINDOW_LOOPS], taken[DNL_WINDOW_LOOPS];
    dnl_window_buffer src, copy, products, sums;
    int64_t windows, worker_bytes, product_scratch;
    double cycles;
    int workers;

    const dnl_stage *product; /* null if the adder multiplies */
    int weights_slot;
    const dnl_mapper *copier, *adder, *finishers[1 << DNL_CUTS]; /* a bit for each short cut */
} dnl_scatter;

/* Where a window starts along one loop: in src, and as positions in dst. */
typedef struct dnl_window_start {
    int64_t src, first_tap, sums;
} dnl_window_start;

static inline dnl_window_start dnl_start_of_window(const dnl_scatter *c, int loop, int64_t dst)
{
    dnl_window_start at;
    if (loop < DNL_AXES) {
        const dnl_axis *axis = &c->problem.axis[loop];
        int64_t earliest = dnl_max(dst + axis->pad - (axis->taps - 1) * axis->dilation, 0);
        at.src = dnl_min(dnl_div_up(earliest, axis->stride), axis->out - c->taken[loop]);
        at.first_tap = at.src * axis->stride - axis->pad;
    } else {
        at.src = at.first_tap = dnl_min(dst, c->total[loop] - c->made[loop]);
    }
    at.sums = dnl_min(dst, at.first_tap);
    return at;
}

/* The strides of dst and of the epilogue's operands along a loop, which for groups count `outputs`
 * channels. */
static inline const dnl_dim *dnl_window_dim(const dnl_conv_problem *p, int loop)
{
    return loop < DNL_AXES ? &p->pixel[loop] : loop == DNL_IMAGES ? &p->batch : &p->channel;
}

/* ---- Running --------------------------------------------------------------------------------- */

typedef struct dnl_scatter_job {
    const dnl_scatter *c;
    const dnl_frame *frame;
} dnl_scatter_job;

static void dnl_map_window(const dnl_mapper *mapper, dnl_frame *frame, char *from, char *to)
{
    frame->call.slot[DNL_SLOT_A] = from;
    frame->call.slot[DNL_SLOT_DST] = to;
    dnl_run_mapper(mapper, frame);
}

/* Adds each tap's products to the sums, of which `first` is for the first tap and pixel. */
static void dnl_add_taps(const dnl_scatter *c, dnl_frame *frame, char *products, char *first)
{
    const dnl_conv_problem *p = &c->problem;
    for (int64_t tap = 0; tap < c->taken[DNL_TAPS]; tap++) {
        int64_t rest = tap, offset = 0;
        for (int i = DNL_X; i >= 0; i--)
            offset +=
                dnl_next_digit(&rest, p->axis[i].taps) * p->axis[i].dilation * c->sums.stride[i];
        dnl_map_window(c->adder, frame, products + tap * c->products.stride[DNL_TAPS],
                       first + offset);
        if (!c->product)
            frame->call.slot[DNL_SLOT_B] += 4 * p->groups * p->outputs;
    }
}

static void dnl_scatter_task(void *context, int64_t window, int worker)
{
    const dnl_scatter *c = ((const dnl_scatter_job *)context)->c;
    const dnl_conv_problem *p = &c->problem;
    dnl_frame frame = *((const dnl_scatter_job *)context)->frame;
    char *scratch = frame.scratch + worker * c->worker_bytes, **slot = frame.call.slot;
    char *src = slot[p->route.a], *first_tap = scratch + c->sums.offset, *first_sum = first_tap;

    int64_t start[DNL_WINDOW_LOOPS] = {0};
    int short_cuts = 0;
    for (int i = 0; i < DNL_CUTS; i++) {
        int loop = c->cut[i];
        start[loop] =
            dnl_next_digit(&window, dnl_div_up(c->total[loop], c->made[loop])) * c->made[loop];
        short_cuts |= (start[loop] + c->made[loop] > c->total[loop]) << i;
    }
    for (int loop = 0; loop < DNL_CHANNELS; loop++) {
        dnl_window_start at = dnl_start_of_window(c, loop, start[loop]);
        src += at.src * c->src.stride[loop];
        first_tap += (at.first_tap - at.sums) * c->sums.stride[loop];
        first_sum += (start[loop] - at.sums) * c->sums.stride[loop];
        dnl_move_along(slot, p->route.slots, dnl_window_dim(p, loop),
                       start[loop] * (loop == DNL_GROUPS ? p->outputs : 1));
        if (loop == DNL_GROUPS)
            slot[DNL_SLOT_B] = slot[c->weights_slot] + 4 * at.src * p->outputs;
    }

    char *dst = slot[DNL_SLOT_DST];
    if (c->copier) {
        dnl_map_window(c->copier, &frame, src, scratch + c->copy.offset);
        src = scratch + c->copy.offset;
    }
    if (c->product) {
        slot[p->route.a] = src;
        slot[DNL_SLOT_DST] = src = scratch + c->products.offset;
        frame.scratch = scratch + c->product_scratch;
        c->product->run(c->product->plan, &frame);
    }
    memset(scratch + c->sums.offset, 0, (size_t)c->sums.bytes);
    dnl_add_taps(c, &frame, src, first_tap);
    dnl_map_window(c->finishers[short_cuts], &frame, first_sum, dst);
}

static void dnl_run_scatter(const void *plan, const dnl_frame *frame)
{
    dnl_scatter_job job = {(const dnl_scatter *)plan, frame};
    dnl_spread(frame, job.c->workers, job.c->windows, dnl_scatter_task, &job);
}

#endif

/* ================================================================================================
 * src/ops/conv/scatter_plan.h
 * ============================================================================================= */

/* Chooses the window and the layout of a scattering adjoint by estimated cycles, and builds it. */
#ifndef DNL_OPS_CONV_SCATTER_PLAN_H
#define DNL_OPS_CONV_SCATTER_PLAN_H

static inline bool dnl_adder_multiplies(const dnl_conv_problem *p)
{
    return p->inputs == 1 && p->groups > 1;
}

/* ---- The window ------------------------------------------------------------------------------ */

/* Appends a dense buffer to a worker's scratch. Its sizes are not yet known to be reasonable, so it
 * returns the bytes as a double, and the strides stop growing where they would be far too large. */
DNL_COLD static double dnl_lay_out_window(dnl_scatter *c, const int64_t size[DNL_WINDOW_LOOPS],
                                          int element, dnl_window_buffer *buffer)
{
    enum { CROWDING_BYTES = 512 };
    static const uint8_t orders[][DNL_WINDOW_LOOPS] = {
        {DNL_X, DNL_Y, DNL_Z, DNL_IMAGES, DNL_TAPS, DNL_CHANNELS, DNL_GROUPS},
        {DNL_CHANNELS, DNL_GROUPS, DNL_TAPS, DNL_X, DNL_Y, DNL_Z, DNL_IMAGES},
        {DNL_TAPS, DNL_CHANNELS, DNL_GROUPS, DNL_X, DNL_Y, DNL_Z, DNL_IMAGES}};
    double bytes = element;
    for (int i = 0; i < DNL_WINDOW_LOOPS; i++) {
        int loop = orders[c->order][i];
        bool next_line = loop == (c->order == DNL_PIXELS_INNERMOST ? (int)DNL_TAPS : (int)DNL_X);
        buffer->stride[loop] = (int64_t)bytes;
        if (next_line && buffer->stride[loop] % CROWDING_BYTES == 0)
            buffer->stride[loop] += DNL_CACHE_LINE;
        bytes = dnl_smaller((double)buffer->stride[loop] * (double)size[loop], INT32_MAX);
    }
    buffer->offset = c->worker_bytes;
    buffer->bytes = dnl_round_up((int64_t)bytes, DNL_CACHE_LINE);
    c->worker_bytes += buffer->bytes;
    return bytes;
}

/* Fills in all that follows from `made`. */
DNL_COLD static void dnl_shape_window(dnl_scatter *c)
{
    const dnl_conv_problem *p = &c->problem;
    int64_t size[DNL_WINDOW_LOOPS];
    c->windows = 1;
    for (int loop = 0; loop < DNL_WINDOW_LOOPS; loop++) {
        int64_t made = c->made[loop], count = dnl_div_up(c->total[loop], made);
        c->windows *= count;
        c->taken[loop] = size[loop] = made;
        if (loop >= DNL_AXES)
            continue;
        const dnl_axis *axis = &p->axis[loop];
        c->taken[loop] =
            dnl_min(dnl_div_up(made + (axis->taps - 1) * axis->dilation, axis->stride), axis->out);
        /* The sums reach furthest beyond dst in the first window or in the last. */
        for (int last = 0; last < 2; last++) {
            int64_t dst = last * (count - 1) * made;
            dnl_window_start at = dnl_start_of_window(c, loop, dst);
            int64_t end = at.first_tap + dnl_patch_extent(axis, false, c->taken[loop]);
            size[loop] = dnl_max(size[loop], dnl_max(end, dst + made) - at.sums);
        }
    }
    c->worker_bytes = 0;
    size[DNL_TAPS] = 1;
    dnl_lay_out_window(c, size, 4, &c->sums);

    /* A product takes src in any layout, but only in a copy do small images make one long run. */
    c->copy = c->src;
    memcpy(size, c->taken, sizeof size);
    size[DNL_CHANNELS] = p->inputs;
    size[DNL_TAPS] = 1;
    if (c->order != DNL_PIXELS_INNERMOST && p->src_channel != dnl_type_size(p->src_type) &&
        (dnl_adder_multiplies(p) || c->made[DNL_IMAGES] > 1))
        dnl_lay_out_window(c, size, dnl_type_size(p->src_type), &c->copy);
    c->products = c->copy;
    c->products.stride[DNL_CHANNELS] = c->products.stride[DNL_TAPS] = 0;
    if (!dnl_adder_multiplies(p))
        dnl_lay_out_window(c, c->taken, 4, &c->products);
}

/* Cuts the images, then any groups that need no product, and then the axis, until the buffers have
 * about `budget` bytes. */
DNL_COLD static void dnl_size_window(dnl_scatter *c, int64_t budget, int lanes)
{
    memcpy(c->made, c->total, sizeof c->made);
    dnl_shape_window(c);
    for (int i = 0; i < DNL_CUTS; i++) {
        int loop = c->cut[i];
        int64_t unit = loop < DNL_AXES                     ? c->problem.axis[loop].stride
                       : loop == DNL_IMAGES                ? 1
                       : dnl_adder_multiplies(&c->problem) ? lanes
                                                           : c->total[loop];
        while (c->worker_bytes > budget && c->made[loop] > unit) {
            double share = dnl_smaller((double)budget / (double)c->worker_bytes, 0.9);
            c->made[loop] =
                dnl_even_block(c->total[loop], (int64_t)(share * (double)c->made[loop]), unit);
            dnl_shape_window(c);
        }
    }
}

/* ---- Its steps, as spaces -------------------------------------------------------------------- */

/* All the loops but the taps', from one buffer to another. */
DNL_COLD static void dnl_window_space(const int64_t size[DNL_WINDOW_LOOPS],
                                      const dnl_window_buffer *from, const dnl_window_buffer *to,
                                      dnl_space *space)
{
    for (space->rank = 0; space->rank < DNL_TAPS; space->rank++) {
        int loop = space->rank;
        space->dim[loop] = dnl_copy_dim(size[loop], from->stride[loop], to->stride[loop]);
    }
}

DNL_COLD static void dnl_copying_space(const dnl_scatter *c, dnl_space *space)
{
    dnl_window_space(c->taken, &c->src, &c->copy, space);
    space->dim[DNL_CHANNELS].size = c->problem.inputs;
}

DNL_COLD static void dnl_multiplying_space(const dnl_scatter *c, dnl_space *space)
{
    const dnl_conv_problem *p = &c->problem;
    dnl_window_space(c->taken, &c->copy, &c->products, space);
    space->dim[DNL_GROUPS].stride[DNL_SLOT_B] = p->weights_group;
    space->dim[DNL_CHANNELS].stride[DNL_SLOT_A] = 0;
    space->dim[DNL_CHANNELS].stride[DNL_SLOT_B] = p->weights_output;
    dnl_dim *inputs = dnl_add_dim(space, p->inputs, true);
    inputs->stride[DNL_SLOT_A] = c->copy.stride[DNL_CHANNELS];
    inputs->stride[DNL_SLOT_B] = p->weights_input;
    for (int64_t i = DNL_X, step = c->products.stride[DNL_TAPS]; i >= 0; i--) {
        dnl_dim *taps = dnl_add_dim(space, p->axis[i].taps, false);
        taps->stride[DNL_SLOT_B] = p->axis[i].tap_stride;
        taps->stride[DNL_SLOT_DST] = step;
        step *= taps->size;
    }
}

DNL_COLD static void dnl_adding_space(const dnl_scatter *c, dnl_space *space)
{
    const dnl_conv_problem *p = &c->problem;
    dnl_window_space(c->taken, &c->products, &c->sums, space);
    for (int i = 0; i < DNL_AXES; i++)
        space->dim[i].stride[DNL_SLOT_DST] *= p->axis[i].stride;
    if (dnl_adder_multiplies(p)) {
        space->dim[DNL_GROUPS].stride[DNL_SLOT_B] = 4 * p->outputs;
        space->dim[DNL_CHANNELS].stride[DNL_SLOT_B] = 4;
    }
}

/* It has no elements if one of the `short_cuts` never is. */
DNL_COLD static void dnl_finishing_space(const dnl_scatter *c, int short_cuts, dnl_space *space)
{
    dnl_window_space(c->made, &c->sums, &c->sums, space);
    for (int loop = 0; loop < space->rank; loop++)
        for (int slot = DNL_SLOT_DST; slot < DNL_MAX_SLOTS; slot++)
            space->dim[loop].stride[slot] = dnl_window_dim(&c->problem, loop)->stride[slot] *
                                            (loop == DNL_GROUPS ? c->problem.outputs : 1);
    for (int i = 0; i < DNL_CUTS; i++)
        if (short_cuts >> i & 1)
            space->dim[c->cut[i]].size = c->total[c->cut[i]] % c->made[c->cut[i]];
}

/* ---- Planning -------------------------------------------------------------------------------- */

DNL_COLD static dnl_route dnl_route_to_products(const dnl_conv_problem *p)
{
    dnl_route route = {p->route.a, p->route.b, DNL_SLOT_DST, DNL_SLOT_FREE, DNL_NO_SLOT};
    return route;
}

DNL_COLD static double dnl_scatter_cycles(dnl_setup *s, const dnl_scatter *c)
{
    const dnl_conv_problem *p = &c->problem;
    const dnl_backend *backend = s->backend;
    const double small_maps = 1.2; /* they seldom reach full speed */
    dnl_space space;
    dnl_adding_space(c, &space);
    double cycles = (double)c->taken[DNL_TAPS] * dnl_map_cycles(backend, &space, DNL_F32, 4) +
                    (double)c->sums.bytes / (4 * backend->lanes);
    dnl_finishing_space(c, 0, &space);
    cycles += dnl_map_cycles(backend, &space, DNL_F32, dnl_type_size(p->dst_type));
    dnl_copying_space(c, &space);
    if (c->copy.bytes)
        cycles += dnl_map_cycles(backend, &space, p->src_type, dnl_type_size(p->src_type));
    dnl_output plain = dnl_plain_output(s, DNL_F32, DNL_F32);
    dnl_multiplying_space(c, &space);
    if (!dnl_adder_multiplies(p))
        cycles += dnl_price_contraction(s, space, dnl_route_to_products(p), &plain);
    if (c->worker_bytes > backend->cpu->l2_bytes * 3 / 4)
        cycles += 2 * dnl_stream_cycles(backend->cpu, (double)c->worker_bytes);
    /* Nothing is prefetched, so tensors that outgrow L2 are waited for. */
    double bytes = dnl_image_bytes(s, p);
    return small_maps * cycles * (double)c->windows +
           (bytes > (double)backend->cpu->l2_bytes ? dnl_stream_cycles(backend->cpu, bytes) : 0);
}

/* `p` is a whole adjoint. Returns false if it does not suit. `other` is room to work in. */
DNL_COLD static bool dnl_plan_scatter(dnl_setup *s, const dnl_conv_problem *p, dnl_scatter *best,
                                      dnl_scatter *other)
{
    const int64_t l2 = s->backend->cpu->l2_bytes, most_bytes = 4 * l2;
    dnl_scatter *c = other;
    if (dnl_is_integer(p->src_type) || p->batch.dynamic || p->inputs == 0)
        return false;
    DNL_CLEAR(*c);
    c->problem = *p;
    c->cut[0] = DNL_IMAGES;
    c->cut[1] = DNL_GROUPS;
    for (int i = DNL_X; i >= 0; i--) {
        c->total[i] = p->axis[i].in;
        c->src.stride[i] = p->axis[i].src_stride;
        c->cut[2] = i == DNL_X || c->total[i] > 1 ? i : c->cut[2];
    }
    c->total[DNL_IMAGES] = p->batch.size;
    c->total[DNL_GROUPS] = p->groups;
    c->total[DNL_CHANNELS] = p->outputs;
    c->total[DNL_TAPS] = dnl_conv_taps(p);
    c->src.stride[DNL_IMAGES] = p->batch.stride[DNL_SLOT_A];
    c->src.stride[DNL_GROUPS] = p->inputs * p->src_channel;
    c->src.stride[DNL_CHANNELS] = p->src_channel;

    best->cycles = 0;
    for (int order = 0; order <= DNL_TAPS_INNERMOST; order++) {
        c->order = (dnl_window_order)order;

        /* Larger windows leave the cache, but pass over the weights less often. */
        for (int64_t budget = l2 / 8; budget <= most_bytes; budget *= 3) {
            dnl_size_window(c, budget, s->backend->lanes);
            if (c->worker_bytes > most_bytes)
                break;
            c->cycles = dnl_scatter_cycles(s, c);
            if (best->cycles == 0 || c->cycles < best->cycles)
                *best = *c;
            if (c->windows == 1)
                break;
        }
    }
    return best->cycles > 0;
}

/* ---- Building -------------------------------------------------------------------------------- */

DNL_COLD static void dnl_add_to_sums(dnl_program *p, dnl_value x, const void *problem)
{
    const dnl_conv_problem *conv = (const dnl_conv_problem *)problem;
    dnl_series sums = {DNL_SLOT_DST, 0, 0}, weights = {DNL_SLOT_B, 0, 0};
    if (dnl_adder_multiplies(conv)) {
        x = dnl_lane_widen(p, conv->src_type, x);
        dnl_value sum = dnl_load_item(p, sums, 0);
        x = dnl_lane_fma(p, x, dnl_load_item(p, weights, 0), sum);
    } else {
        x = dnl_lane_add(p, x, dnl_load_item(p, sums, 0));
    }
    dnl_store_item(p, sums, 0, x);
}

/* Adds the stage that copies the weights to [tap][group][output], and returns the copy's slot. */
DNL_COLD static int dnl_add_weights_by_tap(dnl_setup *s, const dnl_conv_problem *p)
{
    const int64_t tap = 4 * p->groups * p->outputs, row = p->axis[DNL_X].taps * tap;
    const int64_t strides[] = {p->axis[DNL_Y].taps * row, row, tap, 0, 4, 4 * p->outputs};
    bool constant = dnl_is_constant(s, p->route.b);
    int slot = dnl_add_intermediate(s, dnl_conv_taps(p) * tap, constant);
    int from = constant ? (int)DNL_SLOT_NEW : p->route.b;
    dnl_route route = {from, from, slot, DNL_SLOT_FREE, constant ? p->route.b : (int)DNL_NO_SLOT};
    dnl_space space;
    dnl_weights_space(p, strides, &space);
    dnl_map_program program = {p->weights_type, dnl_store_as_f32, &p->weights_type};
    dnl_add_mapper(s, &space, route, program);
    return slot;
}

/* Builds the product as any op would, and takes its running stage, which comes last, off the op's
 * list. Returns the scratch that it needs. */
DNL_COLD static int64_t dnl_build_window_product(dnl_setup *s, dnl_scatter *c)
{
    dnl_space space;
    dnl_multiplying_space(c, &space);
    dnl_output plain = dnl_plain_output(s, DNL_F32, DNL_F32);
    dnl_problem problem;
    dnl_contraction *product =
        dnl_plan_contraction(s, &space, dnl_route_to_products(&c->problem), &plain, &problem);
    if (product)
        dnl_build_contraction(s, product, &problem, &plain);
    if (s->op->arena.failed)
        return 0;
    dnl_stage **link = &s->op->stages;
    while ((*link)->next)
        link = &(*link)->next;
    c->product = *link;
    *link = NULL;
    s->last_stage = link;
    s->op->shortcut.kernel = NULL;
    return s->stage_scratch;
}

DNL_COLD static void dnl_build_scatter(dnl_setup *s, const dnl_scatter *plan, const dnl_output *out)
{
    dnl_scatter *c = (dnl_scatter *)dnl_keep(s, sizeof *c);
    if (!c)
        return;
    *c = *plan;
    const dnl_conv_problem *p = &c->problem;
    /* The workers share out the windows, or if those are too few, each window's steps. */
    int workers = s->workers;
    c->workers = dnl_workers_for(c->cycles, workers);
    if (c->windows % c->workers != 0 && c->windows < 2 * (int64_t)c->workers)
        c->workers = 1;
    s->workers = c->workers > 1 ? 1 : workers;

    bool multiplies = dnl_adder_multiplies(p);
    c->weights_slot = multiplies ? dnl_add_weights_by_tap(s, p) : p->route.b;
    c->product_scratch = c->worker_bytes;
    if (!multiplies)
        c->worker_bytes += dnl_round_up(dnl_build_window_product(s, c), DNL_CACHE_LINE);

    dnl_space space;
    dnl_route route = {DNL_SLOT_A, DNL_SLOT_B, DNL_SLOT_DST, DNL_SLOT_FREE, DNL_NO_SLOT};
    dnl_map_program copy = {p->src_type, dnl_store_unchanged, &p->src_type};
    dnl_map_program add = {multiplies ? p->src_type : DNL_F32, dnl_add_to_sums, p};
    dnl_map_program finish = {DNL_F32, dnl_finish_sum, out};
    dnl_copying_space(c, &space);
    c->copier = c->copy.bytes ? dnl_build_mapper(s, &space, route, copy) : NULL;
    dnl_adding_space(c, &space);
    c->adder = dnl_build_mapper(s, &space, route, add);
    route.slots = p->route.slots;
    for (int i = 0; i < DNL_COUNT(c->finishers); i++) {
        dnl_finishing_space(c, i, &space);
        c->finishers[i] = dnl_build_mapper(s, &space, route, finish);
    }
    s->workers = workers;
    dnl_add_stage(s, dnl_run_scatter, c, DNL_NO_SLOT, c->workers * c->worker_bytes);

    dnl_info *info = &s->op->info;
    if (multiplies) {
        info->mr = info->splits = 1;
        info->nr = s->backend->lanes;
        info->mc = c->taken[DNL_Z] * c->taken[DNL_Y] * c->taken[DNL_X];
        info->nc = c->taken[DNL_GROUPS] * p->outputs;
        info->kc = 1;
    }
    info->algorithm = "scatter";
    info->tasks = c->windows;
}

#endif

/* ================================================================================================
 * src/ops/conv/layer.h
 * ============================================================================================= */

/* A convolution layer, once its descriptor has been checked.
 *
 * It relates a wide tensor to a narrow one, which has a pixel for each position of the kernel.
 * Normally src is the wide one, and if it is transposed, dst. */
#ifndef DNL_OPS_CONV_LAYER_H
#define DNL_OPS_CONV_LAYER_H

typedef struct dnl_conv_layer {
    dnl_tensor src, weights, dst; /* with explicit strides */
    int64_t groups;
    dnl_axis axis[DNL_AXES]; /* from wide to narrow; the first ones may be of size 1 */
    bool transposed, direct, dynamic;
    dnl_width_rule wide, narrow;
} dnl_conv_layer;

static inline int dnl_dim_of_axis(const dnl_tensor *t, int axis)
{
    int dim = axis + t->rank - DNL_AXES;
    return dim >= 2 ? dim : -1;
}

/* The problem that reads `from`, and writes `to` with the given space, whose strides it takes. */
DNL_COLD static void dnl_pose_conv(const dnl_conv_layer *layer, const dnl_tensor *from,
                                   const dnl_tensor *to, const dnl_space *space, bool adjoint,
                                   dnl_conv_problem *p)
{
    const dnl_tensor *weights = &layer->weights;
    DNL_CLEAR(*p);
    p->src_type = from->type;
    p->weights_type = weights->type;
    p->dst_type = to->type;
    p->groups = layer->groups;
    p->inputs = from->shape[1] / p->groups;
    p->outputs = to->shape[1] / p->groups;
    p->src_channel = dnl_byte_stride(from, 1);
    p->weights_input = dnl_byte_stride(weights, !adjoint);
    p->weights_output = dnl_byte_stride(weights, adjoint);
    p->weights_group = dnl_byte_stride(weights, 0) * (weights->shape[0] / p->groups);
    p->batch = space->dim[0];
    p->batch.dynamic = layer->dynamic;
    p->batch.stride[DNL_SLOT_A] = dnl_byte_stride(from, 0);
    p->channel = space->dim[1];
    for (int i = 0; i < DNL_AXES; i++) {
        int dim = dnl_dim_of_axis(to, i);
        p->axis[i] = layer->axis[i];
        p->axis[i].src_stride = dnl_byte_stride(from, dim);
        p->pixel[i] = dim < 0 ? dnl_copy_dim(1, 0, 0) : space->dim[dim];
    }
    p->dynamic_width = layer->dynamic && to->rank == 3;
    p->in_width = adjoint ? layer->narrow : layer->wide;
    p->out_width = adjoint ? layer->wide : layer->narrow;
}

/* Whether each output pixel is a product of one input pixel, which needs no patch. */
static bool dnl_is_pointwise(const dnl_conv_layer *layer)
{
    for (const dnl_axis *axis = layer->axis; axis < layer->axis + DNL_AXES; axis++)
        if (axis->taps > 1 || axis->pad > 0 || axis->out != axis->in ||
            (axis->stride > 1 && axis->in > 1))
            return false;
    return layer->groups == 1 && !layer->dynamic;
}

#endif

/* ================================================================================================
 * src/ops/conv/passes.h
 * ============================================================================================= */

/* The forward pass and backward data: each becomes problems, which go to their cheapest methods.
 *
 * Going from a layer's wide tensor to its narrow one is the forward problem. Going the other way is
 * its adjoint: one forward problem for each phase of the strides. */
#ifndef DNL_OPS_CONV_PASSES_H
#define DNL_OPS_CONV_PASSES_H

/* What a run of one costs beside its boxes. */
static const double dnl_cycles_a_convolver = 700;

typedef struct dnl_conv_candidates {
    dnl_direct direct, other_direct;
    dnl_thin thin;
    dnl_depthwise depthwise;
    dnl_winograd winograd;
    dnl_unroller unroller;
    dnl_scatter scatter, other_scatter;
} dnl_conv_candidates;

DNL_COLD static const dnl_convolver *dnl_choose_convolver(dnl_setup *s, const dnl_conv_problem *p,
                                                          const dnl_output *out, bool direct,
                                                          dnl_conv_candidates *c)
{
    const dnl_convolver *best = &c->direct.base;
    dnl_plan_direct(s, p, &c->direct, &c->other_direct);
    if (dnl_plan_thin(s, p, &c->thin) && c->thin.base.cycles < best->cycles)
        best = &c->thin.base;
    if (dnl_plan_depthwise(s, p, out, &c->depthwise) && c->depthwise.base.cycles < best->cycles)
        best = &c->depthwise.base;
    if (!direct && dnl_plan_winograd(s, p, &c->winograd) && c->winograd.base.cycles < best->cycles)
        best = &c->winograd.base;
    return best;
}

DNL_COLD static void dnl_build_convolver(dnl_setup *s, const dnl_convolver *best,
                                         const dnl_output *out, const dnl_conv_candidates *c)
{
    void *kept;
    if (best == &c->direct.base && (kept = dnl_keep_plan(s, best, sizeof c->direct)))
        dnl_build_direct(s, (dnl_direct *)kept, *out);
    if (best == &c->thin.base && (kept = dnl_keep_plan(s, best, sizeof c->thin)))
        dnl_build_thin(s, (dnl_thin *)kept, *out);
    if (best == &c->depthwise.base && (kept = dnl_keep_plan(s, best, sizeof c->depthwise)))
        dnl_build_depthwise(s, (dnl_depthwise *)kept, *out);
    if (best == &c->winograd.base && (kept = dnl_keep_plan(s, best, sizeof c->winograd)))
        dnl_build_winograd(s, (dnl_winograd *)kept, *out);
}

enum { DNL_MAX_PHASES = 4096 }; /* each has its own kernels */

DNL_COLD static int64_t dnl_count_phases(const dnl_conv_layer *layer)
{
    int64_t phases = 1;
    for (int i = 0; i < DNL_AXES; i++)
        phases *= dnl_min(layer->axis[i].stride, layer->axis[i].in);
    return phases;
}

/* Narrows `p`, a copy of the whole adjoint, to its phase with the given number. */
DNL_COLD static void dnl_take_phase(dnl_conv_problem *p, int64_t number)
{
    for (int i = DNL_X; i >= 0; i--) {
        dnl_axis forward = p->axis[i], *axis = &p->axis[i];
        int64_t phase = dnl_next_digit(&number, dnl_min(forward.stride, forward.in));
        p->offset[DNL_SLOT_B] += dnl_phase_of_adjoint(&forward, phase, axis);
        p->inputs = axis->taps ? p->inputs : 0;
        axis->taps = dnl_max(axis->taps, 1);
        p->pixel[i].size = axis->out;
        for (int slot = DNL_SLOT_DST; slot < DNL_MAX_SLOTS; slot++) {
            p->offset[slot] += phase * p->pixel[i].stride[slot];
            p->pixel[i].stride[slot] *= axis->out > 1 ? forward.stride : 0;
        }
        if (i == DNL_X) {
            p->out_width.plus += forward.stride - 1 - phase;
            p->out_width.over = forward.stride;
        }
    }
}

/* Makes dst's space that of the product of the matrix and the weights. */
DNL_COLD static void dnl_unrolled_space(const dnl_conv_problem *p, const dnl_unrolled *matrix,
                                        dnl_space *space)
{
    int first_axis = DNL_AXES + 2 - space->rank;
    dnl_dim *outputs = &space->dim[1], *groups = dnl_add_dim(space, p->groups, false);
    for (int slot = DNL_SLOT_DST; slot < DNL_MAX_SLOTS; slot++)
        groups->stride[slot] = outputs->stride[slot] * p->outputs;
    groups->stride[DNL_SLOT_A] = matrix->input * p->inputs;
    groups->stride[DNL_SLOT_B] = p->weights_group;
    outputs->size = p->outputs;
    outputs->stride[DNL_SLOT_B] = p->weights_output;
    space->dim[0].stride[DNL_SLOT_A] = matrix->image;
    dnl_dim *inputs = dnl_add_dim(space, p->inputs, true);
    inputs->stride[DNL_SLOT_A] = matrix->input;
    inputs->stride[DNL_SLOT_B] = p->weights_input;
    for (int i = first_axis; i < DNL_AXES; i++) {
        space->dim[2 + i - first_axis].stride[DNL_SLOT_A] = matrix->pixel[i];
        dnl_dim *taps = dnl_add_dim(space, p->axis[i].taps, true);
        taps->stride[DNL_SLOT_A] = matrix->tap[i];
        taps->stride[DNL_SLOT_B] = p->axis[i].tap_stride;
    }
}

/* If no window meets the padding, src is the matrix already: windows and taps are just strides. */
DNL_COLD static bool dnl_view_windows(const dnl_conv_problem *p, dnl_unrolled *matrix)
{
    *matrix = dnl_src_as_matrix(p);
    for (int i = 0; i < DNL_AXES; i++) {
        const dnl_axis *axis = &p->axis[i];

        matrix->pixel[i] = axis->out > 1 ? axis->stride * axis->src_stride : 0;
        matrix->tap[i] = axis->taps > 1 ? axis->dilation * axis->src_stride : 0;
    }
    return !p->batch.dynamic && !dnl_has_padding(p) &&
           !(p->axis[DNL_Z].pad | p->axis[DNL_Y].pad | p->axis[DNL_X].pad);
}

/* A product's own estimate supposes that src is dense, and that k is one run. */
DNL_COLD static double dnl_cycles_in_place(const dnl_setup *s, const dnl_conv_problem *p,
                                           double estimate)
{
    const double no_copy = 0.9, short_runs = 1.15, sparse = 3;
    const dnl_cpu *cpu = s->backend->cpu;
    bool channels_last = p->src_channel == dnl_type_size(p->src_type);
    double bytes = dnl_image_bytes(s, p),
           cycles = estimate * (dnl_conv_taps(p) > 1 ? short_runs : no_copy);
    if (!channels_last && p->axis[DNL_X].stride > 1 && bytes > (double)cpu->l1_bytes)
        cycles *= sparse;
    /* Each group is a pass over all of a channels-last image. */
    if (channels_last && p->groups > 1 && bytes > (double)cpu->l2_bytes)
        cycles += 2 * dnl_stream_cycles(cpu, bytes);
    return cycles;
}

/* Adds a problem as one product, if that is cheaper than the `rival`. The product reads src where
 * it is or unrolled, and live weights where they are, whereas every other method must first pack
 * them. */
DNL_COLD static bool dnl_try_product(dnl_setup *s, const dnl_conv_problem *p, double rival,
                                     const dnl_space *dst, dnl_output out, dnl_unroller *u)
{
    const dnl_cpu *cpu = s->backend->cpu;
    bool live = !dnl_is_constant(s, p->route.b), unrolls = false;
    double least = rival + dnl_cycles_a_convolver +
                   (live ? (double)p->groups * dnl_reordering_cycles(cpu, p) : 0);
    dnl_space best;
    best.rank = 0;
    for (int copies = 0; copies <= live; copies++) {
        dnl_space space = *dst;
        if (copies ? !dnl_plan_unroller(s, p, 4 * cpu->l2_bytes, u)
                   : !dnl_view_windows(p, &u->matrix))
            continue;
        dnl_unrolled_space(p, &u->matrix, &space);
        double cycles = dnl_price_contraction(s, space, p->route, &out);
        cycles = copies ? cycles + u->cycles : dnl_cycles_in_place(s, p, cycles);
        if (cycles < least) {
            least = cycles;
            best = space;
            unrolls = copies;
        }
    }
    if (best.rank == 0)
        return false;
    dnl_route route = p->route;
    route.a = unrolls ? dnl_add_unroller(s, u) : route.a;
    out.weights_sums = 0; /* it makes its own */
    dnl_add_product(s, &best, 0, route, &out);
    return true;
}

/* Adds an adjoint by scattering, if that is cheaper than its phases. */
DNL_COLD static bool dnl_try_scattering(dnl_setup *s, const dnl_conv_layer *layer,
                                        const dnl_conv_problem *whole, const dnl_output *out,
                                        dnl_conv_candidates *c)
{
    const dnl_cpu *cpu = s->backend->cpu;

    int64_t phases = dnl_count_phases(layer);
    if ((phases == 1 && dnl_adder_multiplies(whole)) ||
        !dnl_plan_scatter(s, whole, &c->scatter, &c->other_scatter))
        return false;
    /* The phases each make a pass over the tensors. */
    double bytes = dnl_image_bytes(s, whole);
    double rival = phases > 1 && bytes > (double)cpu->l2_bytes
                       ? dnl_smaller((double)phases / 4, 1) * dnl_stream_cycles(cpu, bytes)
                       : 0;
    for (int64_t phase = 0; phase < phases && rival <= c->scatter.cycles; phase++) {
        dnl_conv_problem p = *whole;
        dnl_take_phase(&p, phase);
        rival += dnl_cycles_a_convolver +
                 dnl_choose_convolver(s, &p, out, layer->direct, c)->cycles +
                 (dnl_is_constant(s, p.route.b) ? 0 : dnl_reordering_cycles(cpu, &p));
    }

    if (rival <= c->scatter.cycles)
        return false;
    dnl_build_scatter(s, &c->scatter, out);
    return true;
}

/* Adds the stages that write the slot route.dst from route.a, with the weights in route.b. */
DNL_COLD static void dnl_add_conv(dnl_setup *s, const dnl_conv_layer *layer, bool adjoint,
                                  dnl_route route, dnl_output out)
{
    const dnl_tensor *to = &s->operands[route.dst].tensor;
    if (dnl_elements(to) == 0)
        return;
    dnl_space space;
    dnl_start_space(&space, to);
    dnl_attach_operands(s, &space, to->rank);
    dnl_conv_problem whole, p;
    dnl_pose_conv(layer, &s->operands[route.a].tensor, to, &space, adjoint, &whole);

    dnl_conv_candidates *candidates =
        (dnl_conv_candidates *)dnl_arena_take(&s->temporary, sizeof *candidates);
    if (!candidates)
        return;

    whole.route = route;
    whole.has_zero_point = out.src_zero;
    int64_t phases = adjoint ? dnl_count_phases(layer) : 1;
    bool as_forward = !adjoint || (phases == 1 && dnl_conv_taps(&whole) == 1);
    if (!as_forward && dnl_try_scattering(s, layer, &whole, &out, candidates))
        return;

    if (out.sum_type == DNL_S32) {
        out.weights_sums = dnl_add_slot(s, DNL_FROM_OP, DNL_NO_FIELD);
        s->operands[out.weights_sums].held.type = DNL_S32;
        whole.route.slots = s->op->slots;
    }
    for (int64_t phase = 0; phase < phases && !s->op->arena.failed; phase++) {
        p = whole;
        if (adjoint)
            dnl_take_phase(&p, phase);
        const dnl_convolver *best = dnl_choose_convolver(s, &p, &out, layer->direct, candidates);
        if (!as_forward ||
            !dnl_try_product(s, &p, best->cycles, &space, out, &candidates->unroller))
            dnl_build_convolver(s, best, &out, candidates);
    }
}

#endif

/* ================================================================================================
 * src/ops/conv/weights_pass.h
 * ============================================================================================= */

/* Backward weights: poses the gradients of the weights and the bias, and chooses their methods. */
#ifndef DNL_OPS_CONV_WEIGHTS_PASS_H
#define DNL_OPS_CONV_WEIGHTS_PASS_H

typedef struct dnl_gradient_candidates {
    dnl_gradient direct, other;
    dnl_depthwise_gradient depthwise;
    dnl_winograd_gradient winograd;
    dnl_unroller unrollers[2];
} dnl_gradient_candidates;

DNL_COLD static const dnl_convolver *dnl_choose_gradient(const dnl_setup *s,
                                                         const dnl_conv_problem *p, bool direct,
                                                         dnl_gradient_candidates *c)
{
    enum { FEW_PAIRS = 32 }; /* of an input and an output, in a group */
    const dnl_convolver *depthwise = &c->depthwise.base.base, *winograd = &c->winograd.base.base;
    bool thin = p->groups > 1 && p->inputs > 0 && p->inputs * p->outputs <= FEW_PAIRS;
    if (thin)
        dnl_plan_depthwise_gradient(s, p, &c->depthwise);
    if (dnl_is_depthwise(p))
        return depthwise;
    dnl_plan_direct_gradient(s, p, &c->direct, &c->other);
    if (thin && depthwise->cycles < c->direct.base.cycles)
        return depthwise;
    direct = direct || !dnl_plan_winograd_gradient(s, p, &c->winograd) ||
             winograd->cycles > c->direct.base.cycles;
    return direct ? &c->direct.base : winograd;
}

/* Adds the stages that make a gradient's sums. */
DNL_COLD static dnl_gradient *dnl_add_gradient(dnl_setup *s, const dnl_convolver *best,
                                               const dnl_gradient_candidates *c)
{
    void *kept = NULL;
    if (best == &c->depthwise.base.base && (kept = dnl_keep_plan(s, best, sizeof c->depthwise)))
        dnl_build_depthwise_gradient(s, (dnl_depthwise_gradient *)kept);
    if (best == &c->direct.base && (kept = dnl_keep_plan(s, best, sizeof c->direct)))
        dnl_build_direct_gradient(s, (dnl_gradient *)kept, false);
    if (best == &c->winograd.base.base && (kept = dnl_keep_plan(s, best, sizeof c->winograd)))
        dnl_build_winograd_gradient(s, (dnl_winograd_gradient *)kept);
    if (kept)
        dnl_add_gradient_stages(s, (dnl_gradient *)kept);
    return (dnl_gradient *)kept;
}

/* Adds the stage that moves a gradient's sums, from `offset` on, to route.dst. The space has their
 * strides as slot A's. */
static void dnl_deliver_gradient(dnl_setup *s, const dnl_gradient *g, int64_t offset,
                                 dnl_space *space, dnl_route route, const dnl_output *out)
{
    route.a = route.b = dnl_add_slot(s, DNL_FROM_SCRATCH, DNL_NO_FIELD);
    s->op->bindings[route.a].scratch_offset = s->op->bindings[g->sums_slot].scratch_offset + offset;
    dnl_map_program program = {DNL_F32, dnl_finish_sum, out};
    dnl_add_mapper(s, space, route, program);
}

DNL_COLD static void dnl_split_off_groups(const dnl_conv_problem *p, dnl_dim *outputs,
                                          dnl_dim *groups)
{
    for (int slot = 0; slot < DNL_MAX_SLOTS; slot++)
        groups->stride[slot] = outputs->stride[slot] * p->outputs;
    groups->size = p->groups;
    outputs->size = p->outputs;
}

/* The space of a gradient whose first dimension is the narrow side's channels, cut into groups. */
DNL_COLD static void dnl_gradient_space(const dnl_gradient *g, dnl_space *space)
{
    dnl_dim *groups = dnl_add_dim(space, 1, false);
    dnl_split_off_groups(&g->base.problem, &space->dim[0], groups);
    groups->stride[DNL_SLOT_A] = g->group_bytes;
    space->dim[0].stride[DNL_SLOT_A] = g->output_bytes;
}

/* The forward problem from the slot `wide` to the slot `narrow`, for a gradient to read
 * them both. */
static void dnl_pose_gradient(const dnl_setup *s, const dnl_conv_layer *layer, int wide, int narrow,
                              dnl_conv_problem *p)
{
    dnl_space space;
    dnl_start_space(&space, &s->operands[narrow].tensor);
    dnl_pose_conv(layer, &s->operands[wide].tensor, &s->operands[narrow].tensor, &space, false, p);
    p->route.a = wide;
    p->route.dst = narrow;
}

/* Makes the weights' space that of the product of the narrow tensor, as A, and the matrix. */
DNL_COLD static void dnl_unrolled_gradient_space(const dnl_conv_problem *p,
                                                 const dnl_unrolled *narrow,
                                                 const dnl_unrolled *matrix, dnl_space *space)
{
    int first_axis = DNL_AXES + 2 - space->rank;
    space->dim[0].stride[DNL_SLOT_A] = narrow->input;
    space->dim[1].stride[DNL_SLOT_B] = matrix->input;
    dnl_dim *images = dnl_add_dim(space, p->batch.size, true);
    images->stride[DNL_SLOT_A] = narrow->image;
    images->stride[DNL_SLOT_B] = matrix->image;
    for (int i = first_axis; i < DNL_AXES; i++) {
        space->dim[2 + i - first_axis].stride[DNL_SLOT_B] = matrix->tap[i];
        dnl_dim *pixels = dnl_add_dim(space, p->pixel[i].size, true);
        pixels->stride[DNL_SLOT_A] = narrow->pixel[i];
        pixels->stride[DNL_SLOT_B] = matrix->pixel[i];
    }
    if (p->groups > 1) { /* there is then one tap, whose dimension is free */
        dnl_split_off_groups(p, &space->dim[0], &space->dim[2]);
        space->dim[2].stride[DNL_SLOT_B] = matrix->input * p->inputs;
    }
}

/* The narrow tensor, as the src of a problem that only copies it. */
DNL_COLD static dnl_conv_problem dnl_pose_narrow(const dnl_conv_problem *p)
{
    dnl_conv_problem copy = *p;
    copy.route.a = p->route.dst;
    copy.src_type = p->dst_type;
    copy.inputs = p->outputs;
    copy.src_channel = p->channel.stride[DNL_SLOT_DST];
    copy.batch.stride[DNL_SLOT_A] = p->batch.stride[DNL_SLOT_DST];
    for (int i = 0; i < DNL_AXES; i++) {
        const dnl_dim *pixels = &p->pixel[i];
        dnl_axis same = {pixels->size, pixels->size, 1, 1, 1, 0, pixels->stride[DNL_SLOT_DST], 0};
        copy.axis[i] = same;
    }
    return copy;
}

/* Whether src is the unrolled matrix already. */
DNL_COLD static bool dnl_has_one_inner_tap(const dnl_conv_problem *p)
{
    for (int i = 0; i < DNL_AXES; i++)
        if (p->axis[i].taps > 1 || p->axis[i].stride > 1 || !dnl_meets_no_padding(&p->axis[i]))
            return false;
    return !p->batch.dynamic;
}

/* Adds the gradient as one product, if that is cheaper than the `rival`, or if there is none. Where
 * the narrow tensor's images lie apart, it is unrolled too, so that its pixels make one long k. */
DNL_COLD static bool dnl_try_gradient_product(dnl_setup *s, const dnl_conv_problem *p,
                                              const dnl_convolver *rival, dnl_space space,
                                              dnl_route route, dnl_output *out, dnl_unroller u[2])
{
    const double step = 100, bias = 1.2; /* of the driver, and a pass of its own for the bias */
    const dnl_cpu *cpu = s->backend->cpu;
    dnl_conv_problem narrow = dnl_pose_narrow(p);
    int64_t room = dnl_max(4 * cpu->l2_bytes, dnl_extent_of(&s->operands[route.dst].tensor).bytes);
    bool unrolls = rival && p->groups == 1;
    if (unrolls ? !dnl_plan_unroller(s, p, room, &u[0]) : rival && !dnl_has_one_inner_tap(p))
        return false;
    bool gathers = unrolls && p->batch.size > 1 &&
                   narrow.src_channel != dnl_type_size(narrow.src_type) &&
                   dnl_plan_unroller(s, &narrow, room, &u[1]);
    dnl_unrolled a = gathers ? u[1].matrix : dnl_src_as_matrix(&narrow);
    dnl_unrolled b = unrolls ? u[0].matrix : dnl_src_as_matrix(p);
    dnl_unrolled_gradient_space(p, &a, &b, &space);
    route.a = narrow.route.a;
    route.b = p->route.a;
    if (rival) {
        double cycles = dnl_price_contraction(s, space, route, out);
        cycles = unrolls ? cycles + u[0].cycles + (gathers ? u[1].cycles : 0)
                         : bias * cycles + step * (double)(p->groups * p->batch.size);
        if (cycles >= rival->cycles + dnl_reordering_cycles(cpu, p))
            return false;
    }
    route.a = gathers ? dnl_add_unroller(s, &u[1]) : route.a;
    route.b = unrolls ? dnl_add_unroller(s, &u[0]) : route.b;
    dnl_add_product(s, &space, 0, route, out);
    return true;
}

/* Returns the gradient whose sums also hold those of the narrow tensor alone, if there is one. */
DNL_COLD static dnl_gradient *dnl_add_weights_gradient(dnl_setup *s, const dnl_conv_layer *layer,
                                                       dnl_route route, dnl_output *out)
{
    const dnl_tensor *weights = &s->operands[route.dst].tensor;
    dnl_conv_problem p;
    dnl_pose_gradient(s, layer, layer->transposed ? route.a : route.b,
                      layer->transposed ? route.b : route.a, &p);
    if (dnl_elements(weights) == 0)
        return NULL;
    dnl_space space;
    dnl_start_space(&space, weights);
    dnl_attach_operands(s, &space, weights->rank);

    dnl_gradient_candidates *c =
        (dnl_gradient_candidates *)dnl_arena_take(&s->temporary, sizeof *c);
    if (!c)
        return NULL;
    const dnl_convolver *best =
        dnl_is_pointwise(layer) ? NULL : dnl_choose_gradient(s, &p, layer->direct, c);
    if (dnl_try_gradient_product(s, &p, best, space, route, out, c->unrollers))
        return NULL;

    dnl_gradient *g = dnl_add_gradient(s, best, c);
    if (!g)
        return NULL;
    space.dim[1].stride[DNL_SLOT_A] = g->step_bytes;
    for (int i = 0; i < DNL_AXES; i++)
        if (dnl_dim_of_axis(weights, i) >= 0)
            space.dim[dnl_dim_of_axis(weights, i)].stride[DNL_SLOT_A] = dnl_tap_bytes(g, i);
    dnl_gradient_space(g, &space);
    dnl_deliver_gradient(s, g, 0, &space, route, out);
    dnl_report_gradient(&s->op->info, g);
    return layer->transposed ? NULL : g;
}

/* `g` has the sums of diff_dst, or is null. A gradient with no inputs then makes just those. */
DNL_COLD static void dnl_add_conv_bias_gradient(dnl_setup *s, const dnl_conv_layer *layer,
                                                dnl_gradient *g, dnl_route route,
                                                const dnl_output *out)
{
    const dnl_tensor *diff = &s->operands[route.a].tensor, *bias = &s->operands[route.dst].tensor;
    dnl_space space;
    if (dnl_elements(bias) == 0)
        return;
    if (!g && !layer->dynamic) {
        dnl_start_space(&space, diff);
        for (int i = 0; i < diff->rank; i++) {
            space.dim[i].reduced = i != 1;
            space.dim[i].stride[DNL_SLOT_B] = space.dim[i].stride[DNL_SLOT_DST];
            space.dim[i].stride[DNL_SLOT_DST] = i == 1 ? dnl_byte_stride(bias, 0) : 0;
        }
        route.b = route.a;
        dnl_add_summation(s, &space, route, out);
        return;
    }
    if (!g) {
        dnl_conv_problem p;
        dnl_pose_gradient(s, layer, route.a, route.a, &p);
        p = dnl_pose_narrow(&p);
        p.inputs = 0;
        p.out_width = layer->transposed ? layer->wide : layer->narrow;
        dnl_gradient_candidates *c =
            (dnl_gradient_candidates *)dnl_arena_take(&s->temporary, sizeof *c);
        g = c ? dnl_add_gradient(s, dnl_choose_gradient(s, &p, true, c), c) : NULL;
    }
    if (g) {
        g->has_bias = true;
        if (g->add_box != dnl_add_depthwise_box)
            dnl_build_direct_gradient(s, g, true);
        dnl_start_space(&space, bias);
        dnl_gradient_space(g, &space);
        dnl_deliver_gradient(s, g, g->bias_offset, &space, route, out);
    }
}

#endif

/* ================================================================================================
 * src/ops/conv/conv.h
 * ============================================================================================= */

/* dnl_conv: checks a descriptor, and works out the layer's geometry. */
#ifndef DNL_OPS_CONV_CONV_H
#define DNL_OPS_CONV_CONV_H

/* Checks one of the descriptor's arrays. With a `least` of 1, all zeros mean all ones. */
DNL_COLD static bool dnl_read_spatial(dnl_setup *s, const int64_t given[3], const char *name,
                                      int count, int64_t least, int64_t values[3])
{
    bool all_zero = !given[0] && !given[1] && !given[2];
    for (int i = 0; i < 3; i++) {
        values[i] = all_zero ? least : given[i];
        if (i < count && (values[i] < least || values[i] > INT32_MAX))
            return DNL_REFUSE(s, "%s is %s, but each must be from %lld to %d", name,
                              dnl_list_text(given, count).text, (long long)least, INT32_MAX);
        if (i >= count && given[i] != 0 && given[i] != least)
            return DNL_REFUSE(s, "%s is %s, but src has %d spatial dimensions", name,
                              dnl_list_text(given, 3).text, count);
    }
    return true;
}

DNL_COLD static bool dnl_check_conv_channels(dnl_setup *s, const dnl_conv_desc *desc,
                                             dnl_conv_layer *layer)
{
    const dnl_tensor *src = &desc->src, *weights = &desc->weights;
    if (!dnl_check_tensor(src, "src", s->error) || !dnl_check_tensor(weights, "weights", s->error))
        return false;
    if (src->rank < 3 || src->rank > 5 || weights->rank != src->rank)
        return DNL_REFUSE(s, "src has rank %d and weights %d, but both must be 3, 4 or 5",
                          src->rank, weights->rank);
    long long groups = desc->groups ? desc->groups : 1, channels = src->shape[1];
    if (groups < 0 || groups > INT32_MAX)
        return DNL_REFUSE(s, "groups is %lld, but must be from 1 to %d", groups, INT32_MAX);
    if (channels % groups != 0)
        return DNL_REFUSE(s, "src has %lld channels, which %lld groups do not divide", channels,
                          groups);
    if (weights->shape[0] % groups != 0)
        return DNL_REFUSE(s, "weights have %lld %s, which %lld groups do not divide",
                          (long long)weights->shape[0], desc->transposed ? "inputs" : "outputs",
                          groups);
    if (desc->transposed ? weights->shape[0] != channels : weights->shape[1] != channels / groups)
        return DNL_REFUSE(s,
                          "weights have shape %s, but for src's %lld channels with groups = %lld, "
                          "dimension %d must be %lld",
                          dnl_shape_text(weights).text, channels, groups, !desc->transposed,
                          desc->transposed ? channels : channels / groups);
    if ((double)weights->shape[1] * (double)groups > (double)DNL_MAX_ELEMENTS)
        return DNL_REFUSE(s, "weights of shape %s in %lld groups have too many channels",
                          dnl_shape_text(weights).text, groups);
    int64_t taps = 1;
    for (int dim = 2; dim < weights->rank; dim++)
        taps *= weights->shape[dim];
    if (taps > DNL_MAX_TAPS)
        return DNL_REFUSE(s, "weights of shape %s have %lld taps; the limit is %d",
                          dnl_shape_text(weights).text, (long long)taps, DNL_MAX_TAPS);
    layer->src = dnl_explicit(*src);
    layer->weights = dnl_explicit(*weights);
    layer->groups = groups;
    return true;
}

/* The numbers that the descriptor gives for one axis. */
typedef struct dnl_axis_desc {
    long long size, taps, stride, dilation, before, after, extra;
} dnl_axis_desc;

/* Fills in an axis, and the rules for its two widths. */
DNL_COLD static bool dnl_measure_axis(dnl_setup *s, dnl_axis_desc d, int index,
                                      dnl_conv_layer *layer, dnl_axis *axis)
{
    const double limit = (double)DNL_MAX_ELEMENTS;
    if (d.taps == 0 || (double)d.taps * (double)d.dilation > limit ||
        (double)d.size * (layer->transposed ? (double)d.stride : 1) > limit)
        return DNL_REFUSE(s,
                          "weights have %lld taps along spatial dimension %d, which does not suit "
                          "a size of %lld, a stride of %lld and a dilation of %lld",
                          d.taps, index, d.size, d.stride, d.dilation);
    if (d.extra > 0 && (!layer->transposed || d.extra >= dnl_max(d.stride, d.dilation)))
        return DNL_REFUSE(s,
                          "output_padding[%d] is %lld, but needs `transposed`, and a larger stride "
                          "or dilation than %lld and %lld",
                          index, d.extra, d.stride, d.dilation);

    long long span = (d.taps - 1) * d.dilation + 1, padding = d.before + d.after;
    dnl_width_rule same = {1, 0, 1}, narrowed = {1, padding - span + d.stride, d.stride};
    dnl_width_rule widened = {d.stride, span - padding + d.extra - d.stride, 1};
    layer->wide = layer->transposed ? widened : same;
    layer->narrow = layer->transposed ? same : narrowed;
    axis->in = dnl_width_for(layer->wide, d.size);
    axis->out = dnl_width_for(layer->narrow, d.size);
    axis->taps = d.taps;
    axis->stride = d.stride;
    axis->dilation = d.dilation;
    axis->pad = d.before;
    if (!layer->transposed && axis->out == 0)
        return DNL_REFUSE(s,
                          "along spatial dimension %d the weights span %lld, but src is only %lld "
                          "with its padding",
                          index, span, d.size + padding);
    if (layer->transposed && (axis->in == 0 || axis->out == 0))
        return DNL_REFUSE(s,
                          "along spatial dimension %d a src of %lld, with weights that span %lld "
                          "and padding of %lld, leaves no output",
                          index, d.size, span, padding);
    return true;
}

DNL_COLD static bool dnl_check_conv_axes(dnl_setup *s, const dnl_conv_desc *desc,
                                         dnl_conv_layer *layer)
{
    int count = layer->src.rank - 2;
    int64_t stride[3], dilation[3], both[3], before[3], after[3], extra[3];
    if (!dnl_read_spatial(s, desc->stride, "stride", count, 1, stride) ||
        !dnl_read_spatial(s, desc->dilation, "dilation", count, 1, dilation) ||
        !dnl_read_spatial(s, desc->padding, "padding", count, 0, both) ||
        !dnl_read_spatial(s, desc->padding_begin, "padding_begin", count, 0, before) ||
        !dnl_read_spatial(s, desc->padding_end, "padding_end", count, 0, after) ||
        !dnl_read_spatial(s, desc->output_padding, "output_padding", count, 0, extra))
        return false;
    for (int axis = 0; axis < DNL_AXES; axis++) {
        int i = axis + count - DNL_AXES;
        dnl_axis unit = {1, 1, 1, 1, 1, 0, 0, 0};
        layer->axis[axis] = unit;
        if (i < 0)
            continue;
        dnl_axis_desc d = {
            layer->src.shape[2 + i], layer->weights.shape[2 + i], stride[i], dilation[i],
            both[i] + before[i],     both[i] + after[i],          extra[i]};
        layer->axis[axis].tap_stride = dnl_byte_stride(&layer->weights, 2 + i);
        if (!dnl_measure_axis(s, d, i, layer, &layer->axis[axis]))
            return false;
    }
    return true;
}

DNL_COLD static bool dnl_infer_conv_dst(dnl_setup *s, const dnl_conv_desc *desc,
                                        dnl_conv_layer *layer)
{
    const dnl_tensor *src = &layer->src;
    dnl_tensor result;
    DNL_CLEAR(result);
    result.type = dnl_default_dst_type(src->type, &desc->quantization);
    result.rank = src->rank;
    result.shape[0] = src->shape[0];
    result.shape[1] =
        layer->transposed ? layer->weights.shape[1] * layer->groups : layer->weights.shape[0];
    bool one_pixel = true;
    for (int dim = 2; dim < src->rank; dim++) {
        const dnl_axis *axis = &layer->axis[dim + DNL_AXES - src->rank];
        result.shape[dim] = layer->transposed ? axis->in : axis->out;
        one_pixel &= src->shape[dim] <= 1;
    }
    if (src->strides[1] == 1 && (!one_pixel || src->strides[src->rank - 1] > 1))
        result = dnl_channels_last(result);
    return dnl_infer_output(s, &desc->dst, &result, "dst", &layer->dst);
}

/* Reshapes a tensor of one number, or of one for each of `channels`, so that it broadcasts
 * to dst. */
DNL_COLD static bool dnl_spread_over_channels(dnl_setup *s, dnl_tensor *t, const char *name,
                                              int64_t channels, int rank)
{
    if (!dnl_is_given(t))
        return true;
    if (!dnl_check_tensor(t, name, s->error))
        return false;
    if (dnl_elements(t) != 1 && (t->rank != 1 || t->shape[0] != channels))
        return DNL_REFUSE(s, "%s has shape %s, but must have shape [%lld]", name,
                          dnl_shape_text(t).text, (long long)channels);
    t->shape[0] = dnl_elements(t);
    t->rank = rank - 1;
    for (int i = 1; i < t->rank; i++) {
        t->shape[i] = 1;
        t->strides[i] = 1;
    }
    t->strides[0] = t->strides[0] ? t->strides[0] : 1;
    return true;
}

DNL_COLD static bool dnl_conv_forward(dnl_setup *s, const dnl_conv_desc *desc,
                                      const dnl_conv_layer *layer)
{
    dnl_tensor bias = desc->bias;
    dnl_quantization q = desc->quantization;
    int64_t channels = layer->dst.shape[1];
    int rank = layer->dst.rank;
    if (dnl_is_given(&q.weights_zero_point))
        return DNL_REFUSE(s, "weights_zero_point is not supported: the weights must be symmetric");
    if (!dnl_spread_over_channels(s, &bias, "bias", channels, rank) ||
        !dnl_spread_over_channels(s, &q.src_scale, "src_scale", 1, rank) ||
        !dnl_spread_over_channels(s, &q.src_zero_point, "src_zero_point", 1, rank) ||
        !dnl_spread_over_channels(s, &q.weights_scale, "weights_scale", channels, rank) ||
        !dnl_spread_over_channels(s, &q.dst_scale, "dst_scale", channels, rank) ||
        !dnl_spread_over_channels(s, &q.dst_zero_point, "dst_zero_point", channels, rank))
        return false;
    if (layer->src.data)
        return DNL_REFUSE(s, "src cannot be a constant");

    dnl_forward forward = {&layer->src, &layer->weights, &bias, desc->post, &q};
    dnl_route route;
    dnl_output out;
    if (!dnl_add_forward(s, &forward, &layer->dst, &route, &out))
        return false;
    const dnl_tensor *zero = &q.src_zero_point;
    if (zero->data && !dnl_can_pad_with(dnl_read_integer(zero->data, zero->type), layer->src.type))
        return DNL_REFUSE(s, "src_zero_point is %d, which is not a value of type %s",
                          dnl_read_integer(zero->data, zero->type), dnl_type_name(layer->src.type));
    dnl_add_conv(s, layer, layer->transposed, route, out);
    return true;
}

DNL_COLD static bool dnl_conv_backward(dnl_setup *s, const dnl_conv_desc *desc,
                                       const dnl_conv_layer *layer)
{
    dnl_backward backward = {desc->pass,  &layer->src, &layer->weights,
                             &layer->dst, desc->post,  &desc->quantization};
    dnl_route route;
    dnl_output out;
    if (desc->pass == DNL_BACKWARD_WEIGHTS && layer->src.data)
        return DNL_REFUSE(s, "src cannot be a constant");
    if (!dnl_add_backward(s, &backward, &route, &out))
        return false;
    if (desc->pass == DNL_BACKWARD_DATA) {
        dnl_add_conv(s, layer, !layer->transposed, route, out);
        return true;
    }

    dnl_gradient *sums = dnl_add_weights_gradient(s, layer, route, &out);
    if (!dnl_add_bias_gradient_slot(s, &desc->bias, &route.dst))
        return false;
    if (route.dst == DNL_NO_SLOT)
        return true;
    if (desc->bias.rank != 1 || desc->bias.shape[0] != layer->dst.shape[1])
        return DNL_REFUSE(s, "bias has shape %s, but must have shape [%lld]",
                          dnl_shape_text(&desc->bias).text, (long long)layer->dst.shape[1]);
    out = dnl_bias_gradient_output(&out, desc->bias.type);
    dnl_add_conv_bias_gradient(s, layer, sums, route, &out);
    return true;
}

DNL_COLD static bool dnl_conv_recipe(dnl_setup *s, const void *descriptor)
{
    const dnl_conv_desc *desc = (const dnl_conv_desc *)descriptor;
    if (!DNL_CHECK_ENUM(desc->algorithm, "algorithm", DNL_DIRECT, s->error))
        return false;
    dnl_conv_layer layer;
    layer.transposed = desc->transposed;
    layer.direct = desc->algorithm == DNL_DIRECT;
    layer.dynamic = desc->dynamic;
    if (!dnl_check_pass(s, &desc->pass) || !dnl_check_conv_channels(s, desc, &layer) ||
        !dnl_check_conv_axes(s, desc, &layer) || !dnl_infer_conv_dst(s, desc, &layer))
        return false;

    if (desc->pass == (layer.transposed ? DNL_FORWARD : DNL_BACKWARD_DATA) &&
        dnl_count_phases(&layer) > DNL_MAX_PHASES)
        return DNL_REFUSE(
            s, "stride is %s, but in this pass the product of its entries may be at most %d",
            dnl_list_text(desc->stride, layer.src.rank - 2).text, DNL_MAX_PHASES);
    if (desc->dynamic)
        s->op->max_batch = layer.src.shape[0];
    if (desc->dynamic && layer.src.rank == 3) {
        dnl_width_rule rule = layer.transposed ? layer.wide : layer.narrow;
        s->op->max_length = layer.src.shape[2];
        s->op->min_length = dnl_div_up(dnl_max(rule.over - rule.plus, 1), rule.times);
    }
    return desc->pass == DNL_FORWARD ? dnl_conv_forward(s, desc, &layer)
                                     : dnl_conv_backward(s, desc, &layer);
}

DNNL_LITE_API dnl_op *dnl_conv(const dnl_conv_desc *desc, dnl_error *error)
{
    return dnl_create("conv", dnl_conv_recipe, desc, desc ? &desc->options : NULL, error);
}

#endif

/* ================================================================================================
 * src/ops/rnn/layer.h
 * ============================================================================================= */

/* A recurrent layer as its descriptor gives it: checks, sizes, and a slot for each tensor. */
#ifndef DNL_OPS_RNN_LAYER_H
#define DNL_OPS_RNN_LAYER_H

typedef enum dnl_rnn_parameter {
    DNL_RNN_WEIGHTS,
    DNL_RNN_RECURRENT,
    DNL_RNN_PROJECTION,
    DNL_RNN_PEEPHOLES, /* the backward pass reads nothing after these */
    DNL_RNN_BIAS,
    DNL_RNN_RECURRENT_BIAS, /* and nothing after this has a gradient */
    DNL_RNN_SCALES,         /* one for each matrix, in their order */
    DNL_RNN_PARAMETERS = DNL_RNN_SCALES + 3
} dnl_rnn_parameter;

static const struct {
    const char *name;
    size_t place; /* in the descriptor */
    int field, gradient;
} dnl_rnn_parameters[DNL_RNN_PARAMETERS] = {
    {"weights", offsetof(dnl_rnn_desc, weights), DNL_FIELD(weights), DNL_FIELD(diff_weights)},
    {"recurrent_weights", offsetof(dnl_rnn_desc, recurrent_weights),
     DNL_RNN_FIELD(recurrent_weights), DNL_RNN_FIELD(diff_recurrent_weights)},
    {"projection", offsetof(dnl_rnn_desc, projection), DNL_RNN_FIELD(projection),
     DNL_RNN_FIELD(diff_projection)},
    {"peepholes", offsetof(dnl_rnn_desc, peepholes), DNL_RNN_FIELD(peepholes),
     DNL_RNN_FIELD(diff_peepholes)},
    {"bias", offsetof(dnl_rnn_desc, bias), DNL_FIELD(bias), DNL_FIELD(diff_bias)},
    {"recurrent_bias", offsetof(dnl_rnn_desc, recurrent_bias), DNL_RNN_FIELD(recurrent_bias),
     DNL_RNN_FIELD(diff_recurrent_bias)},
    {"weights_scale", offsetof(dnl_rnn_desc, weights_scale), DNL_FIELD(weights_scale), 0},
    {"recurrent_scale", offsetof(dnl_rnn_desc, recurrent_scale), DNL_RNN_FIELD(recurrent_scale), 0},
    {"projection_scale", offsetof(dnl_rnn_desc, projection_scale), DNL_RNN_FIELD(projection_scale),
     0},
};

typedef struct dnl_rnn_layer {
    dnl_cell cell;
    dnl_direction direction;
    dnl_gate_order gate_order;
    bool reset_first, has_peepholes, has_projection;
    bool backward, training; /* the first implies the second */
    bool dynamic;
    dnl_type type; /* of src */
    int directions, gates;
    int64_t steps, batch, inputs, hidden, width;

    /* Slots, or 0. The backward pass reads diff_dst and writes diff_src, and the states that it
     * takes and gives are gradients too. */
    int read, parameter[DNL_RNN_PARAMETERS], gradient[DNL_RNN_SCALES];
    int taken[2], given[2]; /* hidden, then cell */
    int lengths, workspace;
} dnl_rnn_layer;

/* The rows of R that multiply h. With the reset first, the candidate's multiply r h instead. */
static inline int64_t dnl_rows_on_hidden(const dnl_rnn_layer *l)
{
    return (l->reset_first ? 2 : l->gates) * l->hidden;
}

static inline const dnl_tensor *dnl_rnn_tensor(const dnl_rnn_desc *desc, int parameter)
{
    return (const dnl_tensor *)(const void *)((const char *)desc +
                                              dnl_rnn_parameters[parameter].place);
}

/* ---- Checks ---------------------------------------------------------------------------------- */

DNL_COLD static bool dnl_check_rnn_kind(dnl_setup *s, const dnl_rnn_desc *d, dnl_rnn_layer *l)
{
    if (!DNL_CHECK_ENUM(d->pass, "pass", DNL_BACKWARD, s->error) ||
        !DNL_CHECK_ENUM(d->cell, "cell", DNL_CELL_SIGMOID, s->error) ||
        !DNL_CHECK_ENUM(d->direction, "direction", DNL_BOTH_SUMMED, s->error) ||
        !DNL_CHECK_ENUM(d->gate_order, "gate_order", DNL_GATES_ONNX, s->error))
        return false;
    l->cell = d->cell;
    l->direction = d->direction;
    l->gate_order = d->gate_order;
    l->reset_first = d->reset_first;
    l->has_peepholes = dnl_is_given(&d->peepholes);
    l->has_projection = dnl_is_given(&d->projection);
    l->backward = d->pass == DNL_BACKWARD;
    l->training = d->training || l->backward;
    l->dynamic = d->dynamic;
    l->directions = d->direction >= DNL_BOTH_CONCATENATED ? 2 : 1;
    l->gates = d->cell == DNL_CELL_LSTM ? 4 : d->cell == DNL_CELL_GRU ? 3 : 1;

    if (d->pass != DNL_FORWARD && !l->backward)
        return DNL_REFUSE(s,
                          "pass must be DNL_FORWARD or DNL_BACKWARD, which finds every gradient");
    if (d->reset_first && d->cell != DNL_CELL_GRU)
        return DNL_REFUSE(s, "reset_first is only for a GRU");
    if ((l->has_peepholes || l->has_projection) && d->cell != DNL_CELL_LSTM)
        return DNL_REFUSE(s, "%s is only for an LSTM",
                          l->has_peepholes ? "peepholes" : "projection");
    return true;
}

static bool dnl_check_real(dnl_setup *s, const dnl_tensor *tensor, const char *name)
{
    return !dnl_is_integer(tensor->type) ||
           DNL_REFUSE(s, "%s has type %s, but must be a floating-point type", name,
                      dnl_type_name(tensor->type));
}

/* Reads the sizes from src and the recurrent weights. */
DNL_COLD static bool dnl_check_rnn_sizes(dnl_setup *s, const dnl_rnn_desc *d, dnl_rnn_layer *l)
{
    const dnl_tensor *src = &d->src, *r = &d->recurrent_weights;
    if (!dnl_check_tensor(src, "src", s->error) || !dnl_check_real(s, src, "src") ||
        !dnl_check_tensor(r, "recurrent_weights", s->error))
        return false;
    if (src->rank != 3 || src->shape[2] == 0)
        return DNL_REFUSE(s,
                          "src has shape %s, but must be [steps, batch, inputs], with inputs > 0",
                          dnl_shape_text(src).text);
    /* Keras keeps its matrices this way round. No other size could be trusted. */
    if (r->rank >= 2 && l->gates > 1 && !l->has_projection && dnl_elements(r) > 0 &&
        r->shape[r->rank - 1] == l->gates * r->shape[r->rank - 2]) {
        dnl_tensor turned = dnl_transposed(*r);
        return DNL_REFUSE(s,
                          "recurrent_weights has shape %s, but must be %s; give matrices that have "
                          "their gates in the columns through dnl_transposed",
                          dnl_shape_text(r).text, dnl_shape_text(&turned).text);
    }
    if (r->rank < 2 || dnl_elements(r) == 0 || r->shape[r->rank - 2] % l->gates != 0)
        return DNL_REFUSE(s, "recurrent_weights has shape %s, but needs %d * hidden rows",
                          dnl_shape_text(r).text, l->gates);
    l->type = src->type;
    l->steps = src->shape[0];
    l->batch = src->shape[1];
    l->inputs = src->shape[2];
    l->hidden = r->shape[r->rank - 2] / l->gates;
    l->width = l->has_projection ? r->shape[r->rank - 1] : l->hidden;
    return true;
}

/* A parameter's shape. It leaves out a single direction unless `given` has it. */
DNL_COLD static dnl_tensor dnl_rnn_shape(const dnl_rnn_layer *l, int parameter,
                                         const dnl_tensor *given)
{
    int64_t rows = l->gates * l->hidden;
    int64_t sizes[DNL_RNN_PARAMETERS][2] = {
        {rows, l->inputs},  {rows, l->width}, {l->width, l->hidden}, /* the matrices */
        {3 * l->hidden, 0}, {rows, 0},        {rows, 0},             /* peepholes and biases */
        {rows, 0},          {rows, 0},        {l->width, 0}};        /* scales */
    int rank = parameter <= DNL_RNN_PROJECTION ? 2 : 1;
    int lead = l->directions > 1 || given->rank > rank;
    dnl_tensor shape = DNL_TENSOR(DNL_F32, l->directions);
    memcpy(shape.shape + lead, sizes[parameter], sizeof sizes[parameter]);
    shape.rank = rank + lead;
    return shape;
}

DNL_COLD static bool dnl_check_rnn_parameter(dnl_setup *s, const dnl_rnn_desc *d,
                                             const dnl_rnn_layer *l, int parameter)
{
    const dnl_tensor *tensor = dnl_rnn_tensor(d, parameter);
    const char *name = dnl_rnn_parameters[parameter].name;
    bool is_scale = parameter >= DNL_RNN_SCALES;
    if (parameter > DNL_RNN_RECURRENT && !dnl_is_given(tensor))
        return true;
    if (!dnl_check_tensor(tensor, name, s->error))
        return false;
    if (is_scale && l->training)
        return DNL_REFUSE(s, "%s is only for inference", name);
    if (parameter == DNL_RNN_SCALES + DNL_RNN_PROJECTION && !l->has_projection)
        return DNL_REFUSE(s, "projection_scale needs a projection");

    dnl_tensor shape = dnl_rnn_shape(l, parameter, tensor);
    if (is_scale ? !dnl_broadcasts_to(tensor, &shape) : !dnl_same_shape(tensor, &shape))
        return DNL_REFUSE(s, "%s has shape %s, but must %s %s%s", name, dnl_shape_text(tensor).text,
                          is_scale ? "broadcast to" : "be", dnl_shape_text(&shape).text,
                          parameter == DNL_RNN_RECURRENT ? " for this `cell` and `direction`" : "");
    if (is_scale && tensor->type != DNL_F32)
        return DNL_REFUSE(s, "%s has type %s, but must be f32", name, dnl_type_name(tensor->type));
    bool compressed = parameter <= DNL_RNN_PROJECTION && dnl_is_int8(tensor->type) && !l->training;
    return compressed || dnl_check_real(s, tensor, name);
}

/* ---- Slots ----------------------------------------------------------------------------------- */

/* A tensor that is read where it lies, or from a plain copy if it is constant. */
DNL_COLD static int dnl_add_unpacked(dnl_setup *s, const dnl_tensor *tensor, int field)
{
    int slot = dnl_add_tensor(s, tensor, field);
    if (dnl_is_constant(s, slot))
        dnl_copy_constant(s, slot);
    return slot;
}

DNL_COLD static int dnl_add_optional(dnl_setup *s, dnl_tensor tensor, int field, bool output)
{
    int slot = dnl_add_tensor(s, &tensor, field);
    s->op->bindings[slot].optional = true;
    s->operands[slot].output = output;
    return slot;
}

DNL_COLD static void dnl_add_rnn_states(dnl_setup *s, dnl_rnn_layer *l)
{
    /* [backward][hidden or cell][taken or given] */
    static const int fields[2][2][2] = {
        {{DNL_RNN_FIELD(hidden_in), DNL_RNN_FIELD(hidden_out)},
         {DNL_RNN_FIELD(cell_in), DNL_RNN_FIELD(cell_out)}},
        {{DNL_RNN_FIELD(diff_hidden_out), DNL_RNN_FIELD(diff_hidden_in)},
         {DNL_RNN_FIELD(diff_cell_out), DNL_RNN_FIELD(diff_cell_in)}}};
    for (int i = 0; i < (l->cell == DNL_CELL_LSTM ? 2 : 1); i++) {
        dnl_tensor state = DNL_TENSOR(DNL_F32, l->directions * l->batch, i ? l->hidden : l->width);
        l->taken[i] = dnl_add_optional(s, state, fields[l->backward][i][0], false);
        l->given[i] = dnl_add_optional(s, state, fields[l->backward][i][1], true);
        s->operands[l->taken[i]].elementwise = true;
    }
    l->lengths = dnl_add_optional(s, DNL_TENSOR(DNL_S32, l->batch), DNL_RNN_FIELD(lengths), false);
}

DNL_COLD static bool dnl_add_rnn_parameter(dnl_setup *s, const dnl_rnn_desc *d, dnl_rnn_layer *l,
                                           int i)
{
    const dnl_tensor *tensor = dnl_rnn_tensor(d, i);
    int field = dnl_rnn_parameters[i].field, gradient = dnl_rnn_parameters[i].gradient;
    if (l->backward && i >= DNL_RNN_SCALES)
        return true;
    if (!dnl_is_given(tensor)) {
        dnl_add_absent(s, l->backward ? gradient : field);
        return true;
    }
    if (i <= DNL_RNN_PROJECTION)
        l->parameter[i] = dnl_add_tensor(s, tensor, field);
    else if (i == DNL_RNN_PEEPHOLES || !l->backward)
        l->parameter[i] = dnl_add_unpacked(s, tensor, field);
    if (!l->backward)
        return true;
    if (!dnl_add_written(s, tensor, dnl_rnn_parameters[i].name, gradient, &l->gradient[i]))
        return false;
    s->op->bindings[l->gradient[i]].optional = true;
    return true;
}

/* Fills in all of `l` but the workspace. What the pass writes for each step is DNL_SLOT_DST. */
DNL_COLD static bool dnl_add_rnn_layer(dnl_setup *s, const dnl_rnn_desc *d, dnl_rnn_layer *l)
{
    if (!dnl_check_rnn_kind(s, d, l) || !dnl_check_rnn_sizes(s, d, l))
        return false;
    for (int i = 0; i < DNL_RNN_PARAMETERS; i++)
        if (!dnl_check_rnn_parameter(s, d, l, i))
            return false;
    int64_t outputs = l->width * (d->direction == DNL_BOTH_CONCATENATED ? 2 : 1);
    dnl_tensor dst, result = DNL_TENSOR(l->type, l->steps, l->batch, outputs);
    int written;
    if (!dnl_infer_output(s, &d->dst, &result, "dst", &dst) || !dnl_check_real(s, &dst, "dst") ||
        !(l->backward ? dnl_add_written(s, &d->src, "src", DNL_FIELD(diff_src), &written)
                      : dnl_add_written(s, &dst, "dst", DNL_FIELD(dst), &written)))
        return false;
    s->op->bindings[written].optional = l->backward;
    l->read = l->backward ? dnl_add_tensor(s, &dst, DNL_FIELD(diff_dst))
                          : dnl_add_unpacked(s, &d->src, DNL_FIELD(src));
    for (int i = 0; i < DNL_RNN_PARAMETERS; i++)
        if (!dnl_add_rnn_parameter(s, d, l, i))
            return false;
    dnl_add_rnn_states(s, l);
    for (int i = 0; i < DNL_QUANTIZATION_FIELDS && !l->backward; i++)
        if (DNL_QUANTIZATION_FIELD(i) != DNL_FIELD(weights_scale)) /* which has a slot */
            s->op->undeclared |= 1u << i;
    return true;
}

#endif

/* ================================================================================================
 * src/ops/rnn/sheets.h
 * ============================================================================================= */

/* Where a recurrent layer keeps its vectors, and how it cuts up the batch and the steps.
 *
 * The batch is cut into groups of sequences, which go through their steps independently, a block of
 * steps at a time. Each kind of vector has a sheet, with a row of f32 for each sequence:
 *
 *     for one step     | s0 s1 s2 |                                       in scratch
 *     for a block      | s0 s1 s2 | s0 s1 s2 | ...                        in scratch
 *     for every step   | s0 s1 s2 | s0 s1 s2 | ... | s3 s4 | s3 s4 | ...  in the workspace
 *
 * So many steps are one matrix. Steps count from where a sequence starts, which makes both
 * directions look alike. Nothing here depends on the threads, so neither do a result's bits; and
 * nothing in the workspace depends on the pass or the back end. */
#ifndef DNL_OPS_RNN_SHEETS_H
#define DNL_OPS_RNN_SHEETS_H

/* A sheet's number is also its slot in the cell's kernels. */
typedef enum dnl_sheet_name {
    DNL_NO_SHEET,
    /* In the backward pass, the first three hold gradients. */
    DNL_SHEET_HIDDEN = DNL_SLOT_FREE,
    DNL_SHEET_CELL,   /* backward in a GRU: the part of h's gradient that passes by the weights */
    DNL_SHEET_OUTPUT, /* h, on its way to dst */
    DNL_SHEET_SUMS,   /* what a step's product hands to the cell */
    DNL_SHEET_INPUT,
    DNL_SHEET_GATES, /* W x; in training, the cell replaces it by the gates */
    DNL_SHEET_INNER, /* o tanh(c) before a projection, a GRU's r h, or its candidate's R h */
    DNL_SHEET_OLD_HIDDEN,
    DNL_SHEET_OLD_CELL,
    DNL_SHEET_DIFF_GATES,     /* the gradient of W x */
    DNL_SHEET_DIFF_RECURRENT, /* and of R h, where that differs */
    DNL_SHEET_DIFF_PEEPHOLES, /* one step's share */
    DNL_SHEET_DIFF_PROJECTED,
    DNL_SHEET_DIFF_INPUT,
    DNL_SHEET_PARAMETERS, /* from here on, by dnl_rnn_parameter: one row that all sequences share */
    DNL_SHEETS = DNL_SHEET_PARAMETERS + (int)DNL_RNN_PARAMETERS
} dnl_sheet_name;

typedef char dnl_sheets_fit_in_slots[(int)DNL_SHEETS <= (int)DNL_MAX_SLOTS ? 1 : -1];

typedef enum dnl_sheet_span {
    DNL_UNUSED,
    DNL_ONE_STEP,
    DNL_ONE_BLOCK,
    DNL_EVERY_STEP,
    DNL_SHARED_ROW
} dnl_sheet_span;

typedef struct dnl_sheet {
    dnl_sheet_span span;
    dnl_type type;
    int64_t width;
    int64_t row, col, direction; /* strides in bytes */
    int64_t offset;              /* in a worker's scratch, or in the workspace */
} dnl_sheet;

typedef struct dnl_sheets {
    dnl_sheet sheet[DNL_SHEETS];
    int64_t group, block; /* the most sequences in a group, and steps in a block */
    bool equal_groups;    /* in every run */
    int64_t scratch_bytes, workspace_bytes;
    /* The sheets that the backward cell would find outside L2, and their bytes for a sequence. */
    int cold[DNL_SHEETS], cold_count;
    int64_t cold_bytes;
} dnl_sheets;

static inline int dnl_parameter_sheet(int parameter)
{
    return (int)DNL_SHEET_PARAMETERS + parameter;
}

/* R h has the gradient of W x, unless a reset gate comes between them. */
static inline int dnl_recurrent_gradient_sheet(const dnl_rnn_layer *l)
{
    return l->cell == DNL_CELL_GRU && !l->reset_first ? DNL_SHEET_DIFF_RECURRENT
                                                      : DNL_SHEET_DIFF_GATES;
}

/* Rows are an odd number of cache lines apart, so that neighbours fall in different sets. */
static void dnl_use_sheet(dnl_sheets *sheets, int name, bool used, dnl_sheet_span span,
                          int64_t width)
{
    dnl_sheet sheet = {span, DNL_F32, width, dnl_odd_lines(4 * width), 4, 0, 0};
    if (used)
        sheets->sheet[name] = sheet;
}

DNL_COLD static void dnl_list_sheets(const dnl_setup *s, const dnl_rnn_layer *l, dnl_sheets *t)
{
    bool lstm = l->cell == DNL_CELL_LSTM, gru = l->cell == DNL_CELL_GRU, training = l->training;
    int64_t hidden = l->hidden, gates = l->gates * hidden;
    dnl_sheet_span saved_block = training ? DNL_EVERY_STEP : DNL_ONE_BLOCK;
    dnl_use_sheet(t, DNL_SHEET_HIDDEN, true, DNL_ONE_STEP, l->width);
    dnl_use_sheet(t, DNL_SHEET_CELL, lstm || (gru && l->backward), DNL_ONE_STEP, hidden);
    dnl_use_sheet(t, DNL_SHEET_OUTPUT, true, DNL_ONE_BLOCK, l->width);
    dnl_use_sheet(t, DNL_SHEET_SUMS, true, DNL_ONE_STEP, l->backward ? hidden : gates);
    dnl_use_sheet(t, DNL_SHEET_INPUT, true, saved_block, l->inputs);
    dnl_use_sheet(t, DNL_SHEET_GATES, true, saved_block, gates);
    dnl_use_sheet(t, DNL_SHEET_INNER, l->has_projection || l->reset_first || (gru && training),
                  training ? DNL_EVERY_STEP : DNL_ONE_STEP, hidden);
    dnl_use_sheet(t, DNL_SHEET_OLD_HIDDEN, training, DNL_EVERY_STEP, l->width);
    dnl_use_sheet(t, DNL_SHEET_OLD_CELL, training && lstm, DNL_EVERY_STEP, hidden);
    dnl_use_sheet(t, DNL_SHEET_DIFF_GATES, training, DNL_EVERY_STEP, gates);
    dnl_use_sheet(t, DNL_SHEET_DIFF_RECURRENT, training && gru && !l->reset_first, DNL_EVERY_STEP,
                  gates);
    dnl_use_sheet(t, DNL_SHEET_DIFF_PEEPHOLES, training && l->has_peepholes, DNL_EVERY_STEP,
                  3 * hidden);
    dnl_use_sheet(t, DNL_SHEET_DIFF_PROJECTED, training && l->has_projection, DNL_EVERY_STEP,
                  l->width);
    dnl_use_sheet(t, DNL_SHEET_DIFF_INPUT, l->backward, DNL_ONE_BLOCK, l->inputs);

    for (int i = DNL_RNN_PEEPHOLES; i < DNL_RNN_PARAMETERS; i++) {
        if (!l->parameter[i])
            continue;
        const dnl_tensor *held = &s->operands[l->parameter[i]].held;
        dnl_sheet *sheet = &t->sheet[dnl_parameter_sheet(i)];
        sheet->span = DNL_SHARED_ROW;
        sheet->type = held->type;
        sheet->col = dnl_byte_stride(held, held->rank - 1);
        sheet->direction = dnl_byte_stride(held, held->rank - 2);
    }
}

/* Each group reads all the recurrent weights at each step. While those stay in L2 that is free, and
 * a batch makes an even number of groups, so that two threads need never meet. Otherwise large
 * groups are best, and threads share each step's columns. */
DNL_COLD static int64_t dnl_choose_group(const dnl_cpu *cpu, const dnl_rnn_layer *l)
{
    enum { SMALL_GROUP = 32, LARGE_GROUP = 128 };
    int64_t batch = dnl_max(l->batch, 1), weights = 4 * l->hidden * l->gates * l->width;
    int64_t room = cpu->l2_bytes * 7 / 8; /* the rest is for one step's sheets */
    if (weights > room)
        return dnl_even_block(batch, LARGE_GROUP, 1);
    /* L2 can feed four rows of multiplies. A matrix unit wants more, and so does a step so short
     * that its latency shows beside the input's product. */
    bool brief =
        weights < cpu->l1_bytes / 2 && 4 * l->hidden * l->gates * l->inputs < 2 * cpu->l1_bytes;
    int64_t fewest_rows = l->type == DNL_BF16 || brief ? 8 : 4;
    if (batch / 2 < fewest_rows)
        return batch;
    return dnl_block_for_count(batch, dnl_round_up(dnl_div_up(batch, SMALL_GROUP), 2), 1);
}

/* A block stays in the cache that holds the weights. If none does, each block fetches them again,
 * so it should be long. */
DNL_COLD static int64_t dnl_choose_block(const dnl_cpu *cpu, const dnl_rnn_layer *l, int64_t group)
{
    enum { FEWEST_ROWS = 24, ROWS_BEYOND_L2 = 256 };
    int64_t gates = l->gates * l->hidden, weights = 4 * gates * (l->inputs + l->width);
    /* A cache holds the weights if they leave a quarter of it for the block. */
    bool in_l1 = weights <= cpu->l1_bytes * 3 / 4, in_l2 = weights <= cpu->l2_bytes * 3 / 4;
    int64_t room = in_l1 ? cpu->l1_bytes / 4 : cpu->l2_bytes / 8;
    int64_t row_bytes = 4 * (l->inputs + gates + l->width);
    int64_t rows = in_l2 ? dnl_max(room / row_bytes, FEWEST_ROWS) : (int64_t)ROWS_BEYOND_L2;
    return dnl_even_block(dnl_max(l->steps, 1), rows / group, 1);
}

DNL_COLD static void dnl_list_cold_sheets(const dnl_rnn_layer *l, dnl_sheets *t)
{
    enum { FEWEST_ROWS = 4 }; /* with fewer, a product has no loads to spare for fetching them */
    if (t->group < FEWEST_ROWS)
        return;
    for (int name = DNL_SHEET_GATES; name < DNL_SHEET_PARAMETERS; name++) {
        bool only_gru = name == DNL_SHEET_INNER || name == DNL_SHEET_OLD_HIDDEN;
        if (t->sheet[name].span == DNL_EVERY_STEP && (!only_gru || l->cell == DNL_CELL_GRU)) {
            t->cold[t->cold_count++] = name;
            t->cold_bytes += t->sheet[name].row;
        }
    }
}

DNL_COLD static bool dnl_plan_sheets(dnl_setup *s, const dnl_rnn_layer *l, dnl_sheets *t)
{
    dnl_list_sheets(s, l, t);
    t->group = dnl_choose_group(s->backend->cpu, l);
    t->block = dnl_choose_block(s->backend->cpu, l, t->group);
    t->equal_groups = t->group == 1 || (!l->dynamic && l->batch % t->group == 0);
    for (int name = DNL_SHEET_HIDDEN; name < DNL_SHEET_PARAMETERS; name++) {
        dnl_sheet *sheet = &t->sheet[name];
        if (sheet->span != DNL_EVERY_STEP) {
            sheet->offset = t->scratch_bytes;
            t->scratch_bytes +=
                t->group * (sheet->span == DNL_ONE_BLOCK ? t->block : 1) * sheet->row;
            continue;
        }
        if (l->steps * l->batch > DNL_MAX_ELEMENTS / DNL_SHEETS / sheet->row)
            return DNL_REFUSE(s, "the workspace for %lld steps of a batch of %lld is too large",
                              (long long)l->steps, (long long)l->batch);
        sheet->offset = t->workspace_bytes;
        sheet->direction = l->steps * l->batch * sheet->row;
        t->workspace_bytes += l->directions * sheet->direction;
    }
    if (l->backward && t->workspace_bytes > s->backend->cpu->l2_bytes)
        dnl_list_cold_sheets(l, t);
    return true;
}

#endif

/* ================================================================================================
 * src/ops/rnn/cells.h
 * ============================================================================================= */

/* The cells, forward and backward, as lane programs. Each lane is one unit of one sequence.
 *
 * Forward, a cell finds W x in the gates' sheet and R h in the sums, and updates the state in
 * place. Backward, it turns the state's gradient into that of the gates before their
 * activations. */
#ifndef DNL_OPS_RNN_CELLS_H
#define DNL_OPS_RNN_CELLS_H

/* In PyTorch's order. */
enum { DNL_LSTM_I, DNL_LSTM_F, DNL_LSTM_G, DNL_LSTM_O };
enum { DNL_GRU_R, DNL_GRU_Z, DNL_GRU_N };

typedef struct dnl_cell_writer {
    dnl_program *p;
    const dnl_rnn_layer *layer;
    const dnl_sheets *sheets;
} dnl_cell_writer;

typedef void dnl_cell_body(const dnl_cell_writer *w);

/* ---- Sheets ---------------------------------------------------------------------------------- */

/* A sheet with one vector a row has only gate 0. */
static dnl_place dnl_gate_place(const dnl_cell_writer *w, int name, int gate)
{
    static const int lstm[2][4] = {{0, 1, 2, 3}, {0, 2, 3, 1}}, gru[2][3] = {{0, 1, 2}, {1, 0, 2}};
    const dnl_rnn_layer *l = w->layer;
    const dnl_sheet *sheet = &w->sheets->sheet[name];
    bool peephole =
        name == DNL_SHEET_DIFF_PEEPHOLES || name == dnl_parameter_sheet(DNL_RNN_PEEPHOLES);
    int index = l->cell == DNL_CELL_GRU ? gru[l->gate_order][gate] : lstm[l->gate_order][gate];
    dnl_place place = {name, sheet->type,
                       dnl_min(index, peephole ? 2 : 3) * l->hidden * sheet->col};
    return place;
}

DNL_COLD static dnl_value dnl_get_gate(const dnl_cell_writer *w, int name, int gate)
{
    dnl_place place = dnl_gate_place(w, name, gate);
    return dnl_lane_widen(w->p, place.type, dnl_lane_load(w->p, place));
}

DNL_COLD static dnl_value dnl_get_unit(const dnl_cell_writer *w, int name)
{
    return dnl_lane_load(w->p, dnl_place_of(name, DNL_F32));
}

/* These two skip a sheet that the layer does not use, and return the value. */
DNL_COLD static dnl_value dnl_put_gate(const dnl_cell_writer *w, int name, int gate, dnl_value x)
{
    if (w->sheets->sheet[name].span != DNL_UNUSED)
        dnl_lane_store(w->p, dnl_gate_place(w, name, gate), x);
    return x;
}

DNL_COLD static dnl_value dnl_put_unit(const dnl_cell_writer *w, int name, dnl_value x)
{
    if (w->sheets->sheet[name].span != DNL_UNUSED)
        dnl_lane_store(w->p, dnl_place_of(name, DNL_F32), x);
    return x;
}

/* ---- Forward --------------------------------------------------------------------------------- */

DNL_COLD static dnl_value dnl_gate_sum(const dnl_cell_writer *w, int gate)
{
    dnl_value from_input = dnl_get_gate(w, DNL_SHEET_GATES, gate);
    return dnl_lane_add(w->p, from_input, dnl_get_gate(w, DNL_SHEET_SUMS, gate));
}

/* The rough reduction shows only in a gate that is all but shut. */
static dnl_value dnl_open_gate(const dnl_cell_writer *w, dnl_value sum)
{
    return dnl_lane_sigmoid(w->p, sum, DNL_REDUCE_ROUGHLY);
}

/* x + peephole * c */
static dnl_value dnl_peep(const dnl_cell_writer *w, int gate, dnl_value c, dnl_value x)
{
    if (!w->layer->has_peepholes)
        return x;
    return dnl_lane_fma(w->p, c, dnl_get_gate(w, dnl_parameter_sheet(DNL_RNN_PEEPHOLES), gate), x);
}

static dnl_value dnl_save_gate(const dnl_cell_writer *w, int gate, dnl_value x)
{
    return w->layer->training ? dnl_put_gate(w, DNL_SHEET_GATES, gate, x) : x;
}

static void dnl_put_hidden(const dnl_cell_writer *w, dnl_value h)
{
    dnl_put_unit(w, DNL_SHEET_OUTPUT, dnl_put_unit(w, DNL_SHEET_HIDDEN, h));
}

DNL_COLD static void dnl_plain_cell(const dnl_cell_writer *w)
{
    dnl_value sum = dnl_gate_sum(w, 0);
    dnl_value h = w->layer->cell == DNL_CELL_TANH ? dnl_lane_tanh(w->p, sum)
                  : w->layer->cell == DNL_CELL_RELU
                      ? dnl_lane_relu(w->p, sum)
                      : dnl_lane_sigmoid(w->p, sum, DNL_REDUCE_CLOSELY);
    dnl_put_hidden(w, dnl_save_gate(w, 0, h));
}

typedef struct dnl_ratio {
    dnl_value above, below;
} dnl_ratio;

/* Tanh and the logistic function each end in a division, which is their slowest step. This takes it
 * back from the newest value, so that the product of two of them needs only one. */
static dnl_ratio dnl_undivided(dnl_program *p, dnl_value newest)
{
    const dnl_step *step = &p->steps[newest];
    bool divides = step->op == DNL_LANE_DIV;
    dnl_ratio ratio = {divides ? step->in[0] : newest,
                       divides ? step->in[1] : dnl_lane_float(p, 1)};
    p->count -= divides;
    return ratio;
}

static dnl_value dnl_multiply_ratios(dnl_program *p, dnl_ratio a, dnl_ratio b)
{
    dnl_value above = dnl_lane_mul(p, a.above, b.above);
    return dnl_lane_div(p, above, dnl_lane_mul(p, a.below, b.below));
}

DNL_COLD static dnl_value dnl_lstm_gate(const dnl_cell_writer *w, int gate, dnl_value c)
{
    dnl_value sum = dnl_gate_sum(w, gate);
    return gate == DNL_LSTM_G ? dnl_lane_tanh(w->p, sum)
                              : dnl_open_gate(w, dnl_peep(w, gate, c, sum));
}

DNL_COLD static dnl_ratio dnl_lstm_ratio(const dnl_cell_writer *w, int gate, dnl_value c)
{
    dnl_ratio ratio = dnl_undivided(w->p, dnl_lstm_gate(w, gate, c));
    if (w->layer->training)
        dnl_save_gate(w, gate, dnl_lane_div(w->p, ratio.above, ratio.below));
    return ratio;
}

DNL_COLD static void dnl_lstm_cell(const dnl_cell_writer *w)
{
    dnl_program *p = w->p;
    dnl_value old = dnl_put_unit(w, DNL_SHEET_OLD_CELL, dnl_get_unit(w, DNL_SHEET_CELL));
    dnl_ratio i = dnl_lstm_ratio(w, DNL_LSTM_I, old);
    dnl_value added = dnl_multiply_ratios(p, i, dnl_lstm_ratio(w, DNL_LSTM_G, old));
    dnl_value f = dnl_save_gate(w, DNL_LSTM_F, dnl_lstm_gate(w, DNL_LSTM_F, old));
    dnl_value c = dnl_put_unit(w, DNL_SHEET_CELL, dnl_lane_fma(p, f, old, added));
    dnl_ratio o = dnl_lstm_ratio(w, DNL_LSTM_O, c);
    dnl_value h = dnl_multiply_ratios(p, o, dnl_undivided(p, dnl_lane_tanh(p, c)));
    if (w->layer->has_projection)
        dnl_put_unit(w, DNL_SHEET_INNER, h);
    else
        dnl_put_hidden(w, h);
}

static dnl_value dnl_gru_gate(const dnl_cell_writer *w, int gate)
{
    return dnl_open_gate(w, dnl_gate_sum(w, gate));
}

/* h = (1 - z) n + z h, where n = tanh(sum). Only the last step waits for n. */
DNL_COLD static void dnl_gru_update(const dnl_cell_writer *w, dnl_value z, dnl_value sum)
{
    dnl_program *p = w->p;
    dnl_value kept = dnl_lane_mul(p, z, dnl_get_unit(w, DNL_SHEET_HIDDEN));
    dnl_value share = dnl_lane_sub(p, dnl_lane_float(p, 1), z);
    dnl_value n = dnl_save_gate(w, DNL_GRU_N, dnl_lane_tanh(p, sum));
    dnl_put_hidden(w, dnl_lane_fma(p, share, n, kept));
}

DNL_COLD static void dnl_gru_cell(const dnl_cell_writer *w)
{
    dnl_value r = dnl_save_gate(w, DNL_GRU_R, dnl_gru_gate(w, DNL_GRU_R));
    dnl_value z = dnl_save_gate(w, DNL_GRU_Z, dnl_gru_gate(w, DNL_GRU_Z));
    dnl_value recurrent =
        dnl_put_unit(w, DNL_SHEET_INNER, dnl_get_gate(w, DNL_SHEET_SUMS, DNL_GRU_N));
    dnl_value from_input = dnl_get_gate(w, DNL_SHEET_GATES, DNL_GRU_N);
    dnl_gru_update(w, z, dnl_lane_fma(w->p, r, recurrent, from_input));
}

/* With the reset first, the product of R and r h comes between these two. */
DNL_COLD static void dnl_gru_reset(const dnl_cell_writer *w)
{
    dnl_value r = dnl_save_gate(w, DNL_GRU_R, dnl_gru_gate(w, DNL_GRU_R));
    dnl_put_unit(w, DNL_SHEET_INNER, dnl_lane_mul(w->p, r, dnl_get_unit(w, DNL_SHEET_HIDDEN)));
    dnl_put_gate(w, DNL_SHEET_GATES, DNL_GRU_Z, dnl_gru_gate(w, DNL_GRU_Z));
}

DNL_COLD static void dnl_gru_after_reset(const dnl_cell_writer *w)
{
    dnl_value z = dnl_get_gate(w, DNL_SHEET_GATES, DNL_GRU_Z);
    dnl_value from_input = dnl_get_gate(w, DNL_SHEET_GATES, DNL_GRU_N);
    dnl_gru_update(w, z, dnl_lane_add(w->p, from_input, dnl_get_unit(w, DNL_SHEET_SUMS)));
}

static void dnl_save_hidden(const dnl_cell_writer *w)
{
    dnl_put_unit(w, DNL_SHEET_OLD_HIDDEN, dnl_get_unit(w, DNL_SHEET_HIDDEN));
}

static void dnl_output_hidden(const dnl_cell_writer *w)
{
    dnl_put_unit(w, DNL_SHEET_OUTPUT, dnl_get_unit(w, DNL_SHEET_HIDDEN));
}

/* ---- Backward -------------------------------------------------------------------------------- */

/* From the gradient of an activation's result y to that of its argument. */
static dnl_value dnl_through_sigmoid(dnl_program *p, dnl_value gradient, dnl_value y)
{
    return dnl_lane_mul(p, gradient, dnl_lane_fnma(p, y, y, y));
}

static dnl_value dnl_through_tanh(dnl_program *p, dnl_value gradient, dnl_value y)
{
    return dnl_lane_mul(p, gradient, dnl_lane_fnma(p, y, y, dnl_lane_float(p, 1)));
}

static dnl_value dnl_through_relu(dnl_program *p, dnl_value gradient, dnl_value y)
{
    dnl_value zero = dnl_lane_float(p, 0);
    return dnl_lane_select(p, y, DNL_IF_LE, zero, zero, gradient);
}

/* h goes both to dst and to the next step. */
static dnl_value dnl_hidden_gradient(const dnl_cell_writer *w)
{
    dnl_value from_dst = dnl_get_unit(w, DNL_SHEET_OUTPUT);
    return dnl_lane_add(w->p, from_dst, dnl_get_unit(w, DNL_SHEET_HIDDEN));
}

DNL_COLD static void dnl_plain_cell_back(const dnl_cell_writer *w)
{
    dnl_program *p = w->p;
    dnl_value dh = dnl_hidden_gradient(w), h = dnl_get_unit(w, DNL_SHEET_GATES);
    dnl_value d = w->layer->cell == DNL_CELL_TANH   ? dnl_through_tanh(p, dh, h)
                  : w->layer->cell == DNL_CELL_RELU ? dnl_through_relu(p, dh, h)
                                                    : dnl_through_sigmoid(p, dh, h);
    dnl_put_unit(w, DNL_SHEET_DIFF_GATES, d);
}

static void dnl_projection_back(const dnl_cell_writer *w)
{
    dnl_put_unit(w, DNL_SHEET_DIFF_PROJECTED, dnl_hidden_gradient(w));
}

/* Stores the gradient `d` of a gate that peeps at c, and returns dc with the peephole's share. */
DNL_COLD static dnl_value dnl_lstm_gate_back(const dnl_cell_writer *w, int gate, dnl_value d,
                                             dnl_value c, dnl_value dc)
{
    dnl_put_gate(w, DNL_SHEET_DIFF_GATES, gate, d);
    if (w->layer->has_peepholes)
        dnl_put_gate(w, DNL_SHEET_DIFF_PEEPHOLES, gate, dnl_lane_mul(w->p, d, c));
    return dnl_peep(w, gate, d, dc);
}

/* Working out c and tanh(c) again costs less than keeping them. */
DNL_COLD static void dnl_lstm_cell_back(const dnl_cell_writer *w)
{
    dnl_program *p = w->p;
    dnl_value old = dnl_get_unit(w, DNL_SHEET_OLD_CELL);
    dnl_value i = dnl_get_gate(w, DNL_SHEET_GATES, DNL_LSTM_I);
    dnl_value f = dnl_get_gate(w, DNL_SHEET_GATES, DNL_LSTM_F);
    dnl_value g = dnl_get_gate(w, DNL_SHEET_GATES, DNL_LSTM_G);
    dnl_value c = dnl_lane_fma(p, f, old, dnl_lane_mul(p, i, g)), squashed = dnl_lane_tanh(p, c);

    dnl_value dh =
        w->layer->has_projection ? dnl_get_unit(w, DNL_SHEET_SUMS) : dnl_hidden_gradient(w);
    dnl_value o = dnl_get_gate(w, DNL_SHEET_GATES, DNL_LSTM_O);
    dnl_value dc = dnl_through_tanh(p, dnl_lane_mul(p, dh, o), squashed);
    dc = dnl_lane_add(p, dc, dnl_get_unit(w, DNL_SHEET_CELL));
    dnl_value d = dnl_through_sigmoid(p, dnl_lane_mul(p, dh, squashed), o);
    dc = dnl_lstm_gate_back(w, DNL_LSTM_O, d, c, dc);

    d = dnl_through_tanh(p, dnl_lane_mul(p, dc, i), g);
    dnl_put_gate(w, DNL_SHEET_DIFF_GATES, DNL_LSTM_G, d);
    d = dnl_through_sigmoid(p, dnl_lane_mul(p, dc, g), i);
    dnl_value d_old = dnl_lstm_gate_back(w, DNL_LSTM_I, d, old, dnl_lane_mul(p, dc, f));
    d = dnl_through_sigmoid(p, dnl_lane_mul(p, dc, old), f);
    dnl_put_unit(w, DNL_SHEET_CELL, dnl_lstm_gate_back(w, DNL_LSTM_F, d, old, d_old));
}

/* From the gradient of r or z, which is the same for W x and R h. */
DNL_COLD static void dnl_gru_gate_back(const dnl_cell_writer *w, int gate, dnl_value gradient,
                                       dnl_value y)
{
    dnl_value d = dnl_through_sigmoid(w->p, gradient, y);
    dnl_put_gate(w, DNL_SHEET_DIFF_RECURRENT, gate, dnl_put_gate(w, DNL_SHEET_DIFF_GATES, gate, d));
}

DNL_COLD static void dnl_gru_cell_back(const dnl_cell_writer *w)
{
    dnl_program *p = w->p;
    dnl_value dh = dnl_hidden_gradient(w);
    dnl_value z = dnl_get_gate(w, DNL_SHEET_GATES, DNL_GRU_Z);
    dnl_value n = dnl_get_gate(w, DNL_SHEET_GATES, DNL_GRU_N);
    dnl_value gap = dnl_lane_sub(p, dnl_get_unit(w, DNL_SHEET_OLD_HIDDEN), n);
    dnl_gru_gate_back(w, DNL_GRU_Z, dnl_lane_mul(p, dh, gap), z);
    dnl_put_unit(w, DNL_SHEET_CELL, dnl_lane_mul(p, dh, z));
    dnl_value dn = dnl_through_tanh(p, dnl_lane_fnma(p, dh, z, dh), n);
    dnl_put_gate(w, DNL_SHEET_DIFF_GATES, DNL_GRU_N, dn);
    if (w->layer->reset_first)
        return;
    dnl_value r = dnl_get_gate(w, DNL_SHEET_GATES, DNL_GRU_R);
    dnl_put_gate(w, DNL_SHEET_DIFF_RECURRENT, DNL_GRU_N, dnl_lane_mul(p, dn, r));
    dnl_gru_gate_back(w, DNL_GRU_R, dnl_lane_mul(p, dn, dnl_get_unit(w, DNL_SHEET_INNER)), r);
}

/* With the reset first, r has to wait for a product that gives the gradient of r h. */
DNL_COLD static void dnl_gru_reset_back(const dnl_cell_writer *w)
{
    dnl_program *p = w->p;
    dnl_value d = dnl_get_unit(w, DNL_SHEET_SUMS), r = dnl_get_gate(w, DNL_SHEET_GATES, DNL_GRU_R);
    dnl_put_unit(w, DNL_SHEET_CELL, dnl_lane_fma(p, d, r, dnl_get_unit(w, DNL_SHEET_CELL)));
    dnl_gru_gate_back(w, DNL_GRU_R, dnl_lane_mul(p, d, dnl_get_unit(w, DNL_SHEET_OLD_HIDDEN)), r);
}

#endif

/* ================================================================================================
 * src/ops/rnn/matrix.h
 * ============================================================================================= */

/* The product of a sheet and a matrix of weights, which is packed once and then used at every step.
 * A short run reads live weights where they lie.
 *
 * The columns go in strips, a kernel call each. Every other step takes them in the opposite order,
 * so that it starts with those that the step before left in the cache. Threads that share a step
 * always take the same strips, and so each keeps its part in its own L2. */
#ifndef DNL_OPS_RNN_MATRIX_H
#define DNL_OPS_RNN_MATRIX_H

/* Forward: to = from * weights^T * scale + addend. Backward: to = from * weights + addend. */
typedef struct dnl_matrix_use {
    int from, to, addend; /* sheets */
    int weights;          /* a dnl_rnn_parameter */
    int64_t first, count; /* its rows */
} dnl_matrix_use;

/* Where a kernel's operand is, relative to the current row of a sheet. */
typedef struct dnl_matrix_term {
    int sheet;
    int64_t offset, col;
} dnl_matrix_term;

enum { DNL_SLOT_ADDEND = DNL_SLOT_FREE, DNL_SLOT_SCALE, DNL_MATRIX_SLOTS };

typedef struct dnl_rnn_matrix {
    dnl_kernel kernels[2]; /* for a whole strip, and for the last */
    dnl_matrix_term term[DNL_MATRIX_SLOTS];
    int64_t strips, strip_cols, strip_bytes;
    int64_t packed_bytes; /* for one direction, or 0 if the weights are read where they lie */
    char *packed;         /* null if they are live, and so packed at `packed_offset` */
    int64_t packed_offset;
    bool stages;     /* the sheet is converted or padded before the kernels read it */
    bool prefetches; /* each strip asks for the next */
    bool warms;      /* and for its part of the cold sheets */
    double cycles_a_row;

    int slot, directions;
    int64_t source_offset, source_direction;
    dnl_plan plan;
    dnl_packer rows, weights;
} dnl_rnn_matrix;

/* ---- Running --------------------------------------------------------------------------------- */

typedef struct dnl_matrix_job {
    const dnl_rnn_matrix *matrix;
    const dnl_call *call; /* for the first strip */
    int shares;
    bool descending;
    const dnl_region *cold; /* to prefetch, in single rows: the first strip's part of each */
    int cold_count;
} dnl_matrix_job;

static inline void dnl_list_after_strip(const dnl_matrix_job *job, int64_t strip, int64_t next,
                                        dnl_region *ahead)
{
    const dnl_rnn_matrix *m = job->matrix;
    const char *first = job->call->slot[DNL_SLOT_B];
    int64_t start = next * m->strip_bytes;
    DNL_ROLLED
    for (int i = 0; i < job->cold_count; i++) {
        ahead[i] = job->cold[i];
        ahead[i].start += strip * ahead[i].row_bytes;
    }
    dnl_region weights = {first + start, dnl_min(m->strip_bytes, m->packed_bytes - start), 0,
                          m->prefetches && next != strip};
    ahead[job->cold_count] = weights;
    ahead[job->cold_count + 1].rows = 0;
}

static inline void dnl_multiply_strip(const dnl_matrix_job *job, int64_t strip, int64_t next)
{
    const dnl_rnn_matrix *m = job->matrix;
    char *const *first = job->call->slot;
    dnl_region ahead[DNL_SHEETS + 2];
    dnl_list_after_strip(job, strip, next, ahead);
    dnl_call call;
    call.rows = job->call->rows;
    call.ahead = ahead;
    call.slot[DNL_SLOT_A] = first[DNL_SLOT_A];
    call.slot[DNL_SLOT_B] = first[DNL_SLOT_B] + strip * m->strip_bytes;
    for (int slot = DNL_SLOT_DST; slot < DNL_MATRIX_SLOTS; slot++)
        call.slot[slot] =
            m->term[slot].sheet ? first[slot] + strip * m->strip_cols * m->term[slot].col : NULL;
    dnl_call_kernel(&m->kernels[strip + 1 == m->strips], &call);
}

static void dnl_multiply_share(void *context, int64_t share, int worker)
{
    const dnl_matrix_job *job = (const dnl_matrix_job *)context;
    int64_t first = 0, last = job->matrix->strips - 1;
    (void)worker;
    if (job->shares > 1) {
        first = job->matrix->strips * share / job->shares;
        last = job->matrix->strips * (share + 1) / job->shares - 1;
    }
    for (int64_t i = first; i <= last; i++) {
        int64_t next = dnl_min(i + 1, last);
        dnl_multiply_strip(job, job->descending ? first + last - i : i,
                           job->descending ? first + last - next : next);
    }
}

static inline int64_t dnl_source_offset(const dnl_rnn_matrix *m, int64_t direction)
{
    return m->source_offset + direction * m->source_direction;
}

static inline char *dnl_find_matrix(const dnl_rnn_matrix *m, const dnl_frame *frame,
                                    int64_t direction)
{
    if (!m->packed_bytes)
        return frame->call.slot[m->slot] + dnl_source_offset(m, direction);
    return (m->packed ? m->packed : frame->scratch + m->packed_offset) +
           direction * m->packed_bytes;
}

static void dnl_pack_matrix(const dnl_rnn_matrix *m, const char *weights, char *packed,
                            int64_t direction)
{
    dnl_pack(&m->weights, weights + dnl_source_offset(m, direction),
             packed + direction * m->packed_bytes, m->weights.lines, m->weights.k);
}

static void dnl_pack_constant_matrix(const void *plan, const dnl_frame *frame)
{
    const dnl_rnn_matrix *m = (const dnl_rnn_matrix *)plan;
    for (int direction = 0; direction < m->directions; direction++)
        dnl_pack_matrix(m, frame->call.slot[DNL_SLOT_NEW], m->packed, direction);
}

/* ---- Building -------------------------------------------------------------------------------- */

/* Sheets are f32, but may be multiplied as bf16 where that is all that src and the weights hold. */
static bool dnl_may_narrow(const dnl_setup *s, const dnl_rnn_layer *l, dnl_type weights)
{
    return s->options->math == DNL_MATH_BF16 ||
           (l->type == DNL_BF16 && weights != DNL_F32 && weights != DNL_F16);
}

DNL_COLD static dnl_problem dnl_pose_matrix(const dnl_setup *s, const dnl_rnn_layer *l,
                                            const dnl_sheets *sheets, const dnl_matrix_use *use)
{
    const dnl_tensor *weights = &s->operands[l->parameter[use->weights]].tensor;
    int64_t size = dnl_type_size(weights->type), cols = weights->shape[weights->rank - 1];
    int64_t row = use->count > 1 ? dnl_byte_stride(weights, weights->rank - 2) : size;
    int64_t col = cols > 1 ? dnl_byte_stride(weights, weights->rank - 1) : size;
    int64_t steps = use->weights == DNL_RNN_WEIGHTS ? sheets->block : 1;
    dnl_problem p;
    DNL_CLEAR(p);
    p.m = steps * sheets->group;
    p.n = l->backward ? cols : use->count;
    p.k = l->backward ? use->count : cols;
    p.batch = p.k_batch = 1;
    p.a.view = dnl_view_of(DNL_F32, sheets->sheet[use->from].row, 4);
    p.b.view = dnl_view_of(weights->type, l->backward ? col : row, l->backward ? row : col);
    p.b.constant = true;
    p.dst_size = 4;
    p.any_m = !sheets->equal_groups || (steps > 1 && (l->dynamic || l->steps % steps != 0));
    p.may_narrow = dnl_may_narrow(s, l, weights->type);
    return p;
}

/* Live weights are packed at every run, unless it multiplies too few rows by them to repay that. */
static dnl_plan dnl_plan_matrix(const dnl_backend *backend, const dnl_problem *p, bool live,
                                int64_t rows)
{
    const double scattered = 1.2; /* how much slower they are to read where they lie */
    const double whole = 2.5;     /* and to pack than a block that stays in L1 */
    dnl_plan packed = dnl_choose_method(backend, p);
    if (!live)
        return packed;
    dnl_problem as_given = *p;
    as_given.b.constant = false;
    dnl_plan plan = dnl_choose_method(backend, &as_given);
    double loss = (scattered * plan.cycles - packed.cycles) * (double)rows / (double)p->m;
    const dnl_view *b = &p->b.view;
    double packing =
        whole * dnl_pack_cycles(backend, b, b->line, b->k, (double)p->n * (double)p->k);
    return plan.b == DNL_READ_IN_PLACE && loss < packing ? plan : packed;
}

static void dnl_build_whole_packer(dnl_setup *s, dnl_packer *packer, const dnl_problem *p,
                                   const dnl_plan *plan, int side)
{
    bool is_a = side == DNL_SLOT_A;
    dnl_format format = plan->tile.format;
    packer->from = is_a ? p->a.view : p->b.view;
    packer->lines = is_a ? p->m : p->n;
    packer->k = packer->block_k = p->k;
    packer->granule = dnl_granule(&plan->tile);
    packer->width = is_a || plan->method == DNL_METHOD_DOT ? 0 : plan->tile.nr;
    dnl_lay_out_pack(packer, is_a ? format.a : format.b, format.group, s->backend->lanes);
    dnl_build_packer(s->backend, packer);
}

/* The weights as the kernels read them. */
static dnl_view dnl_weights_view(const dnl_rnn_matrix *m, const dnl_problem *p)
{
    return m->packed_bytes ? m->weights.to
                           : dnl_view_in_groups(p->b.view, m->plan.tile.format.group);
}

/* Short strips lose less of what the cache holds at each turn, but each costs a call. */
DNL_COLD static void dnl_choose_strips(const dnl_cpu *cpu, const dnl_problem *p, dnl_rnn_matrix *m)
{
    enum { FEWEST_ROWS_TO_PREFETCH = 8 }; /* with fewer, memory is the limit anyway */
    int64_t nr = m->plan.tile.nr, line = p->k * dnl_type_size(m->plan.tile.format.b);
    int64_t room = cpu->l1_bytes * 3 / 4; /* the rest is for the sheets */
    m->strip_cols = dnl_even_block(p->n, room / line, nr);
    m->strips = dnl_div_up(p->n, m->strip_cols);
    m->strip_bytes = m->strip_cols * dnl_weights_view(m, p).leap;
    m->prefetches =
        m->strips > 1 && m->packed_bytes > cpu->l2_bytes / 2 && p->m >= FEWEST_ROWS_TO_PREFETCH;
    m->cycles_a_row = m->plan.cycles / (double)p->m;
}

/* Writes the epilogue, and returns the slot that the sums start from, or 0. */
static int dnl_write_matrix_epilogue(dnl_program *p, const dnl_rnn_matrix *m, dnl_type addend)
{
    bool scales = m->term[DNL_SLOT_SCALE].sheet, adds = m->term[DNL_SLOT_ADDEND].sheet;
    bool seeds = adds && addend == DNL_F32 && !scales && m->plan.tile.seeds;
    dnl_value x = dnl_lane_input(p);
    if (scales)
        x = dnl_lane_mul(p, x, dnl_lane_load(p, dnl_place_of(DNL_SLOT_SCALE, DNL_F32)));
    if (adds && !seeds) {
        dnl_value bits = dnl_lane_load(p, dnl_place_of(DNL_SLOT_ADDEND, addend));
        x = dnl_lane_add(p, x, dnl_lane_widen(p, addend, bits));
    }
    dnl_lane_store(p, dnl_place_of(DNL_SLOT_DST, DNL_F32), x);
    return seeds ? DNL_SLOT_ADDEND : 0;
}

DNL_COLD static void dnl_build_matrix_kernels(dnl_setup *s, const dnl_sheets *sheets,
                                              const dnl_problem *p, dnl_rnn_matrix *m)
{
    const dnl_tile *tile = &m->plan.tile;
    dnl_view a = m->stages ? m->rows.to : p->a.view, b = dnl_weights_view(m, p);
    dnl_layout a_layout = {a.line, a.k, false}, b_layout = {b.k, b.line, m->weights.width > 0};
    dnl_program program = dnl_new_program(s);
    dnl_kernel_desc desc;
    DNL_CLEAR(desc);
    desc.method = m->plan.method;
    desc.rows = p->m;
    desc.row_counts = p->any_m ? DNL_ROWS_ANY : DNL_ROWS_EXACT;
    desc.program = &program;
    desc.seed =
        dnl_write_matrix_epilogue(&program, m, sheets->sheet[m->term[DNL_SLOT_ADDEND].sheet].type);
    desc.layout[DNL_SLOT_A] = a_layout;
    desc.layout[DNL_SLOT_B] = b_layout;
    for (int slot = DNL_SLOT_DST; slot < DNL_MATRIX_SLOTS; slot++) {
        const dnl_sheet *sheet = &sheets->sheet[m->term[slot].sheet];
        dnl_layout layout = {sheet->row, sheet->col, slot == DNL_SLOT_DST};
        desc.layout[slot] = layout;
    }
    dnl_use_tile(&desc, tile);
    desc.k = dnl_round_up(p->k, desc.granule);
    desc.b_panel = b.leap * tile->nr;
    desc.prefetch_rate = m->prefetches ? dnl_type_size(b.type) / (double)p->m : 0;
    if (m->warms)
        desc.prefetch_rate += (double)sheets->cold_bytes / (double)(p->n * p->k);
    desc.output_is_near = sheets->sheet[m->term[DNL_SLOT_DST].sheet].span == DNL_ONE_STEP;
    for (int last = m->strips == 1; last < 2; last++) {
        desc.cols = last ? p->n - (m->strips - 1) * m->strip_cols : m->strip_cols;
        s->backend->build(s->backend, &desc, &m->kernels[last]);
    }
}

/* The weights' first row is also the first column of whatever runs along their rows. */
DNL_COLD static void dnl_aim_matrix(const dnl_rnn_layer *l, const dnl_sheets *sheets,
                                    const dnl_matrix_use *use, dnl_rnn_matrix *m)
{
    int names[DNL_MATRIX_SLOTS] = {
        use->from, 0, 0, use->to, use->addend, dnl_parameter_sheet(DNL_RNN_SCALES + use->weights)};
    for (int slot = 0; slot < DNL_MATRIX_SLOTS; slot++) {
        const dnl_sheet *sheet = &sheets->sheet[names[slot]];
        bool along_rows = l->backward ? slot == DNL_SLOT_A : slot >= DNL_SLOT_FREE;
        dnl_matrix_term term = {sheet->span != DNL_UNUSED ? names[slot] : 0,
                                along_rows ? use->first * sheet->col : 0, sheet->col};
        m->term[slot] = term;
    }
}

DNL_COLD static void dnl_build_matrix(dnl_setup *s, const dnl_rnn_layer *l,
                                      const dnl_sheets *sheets, const dnl_matrix_use *use,
                                      dnl_rnn_matrix *m)
{
    dnl_problem p = dnl_pose_matrix(s, l, sheets, use);
    m->slot = l->parameter[use->weights];
    m->plan = dnl_plan_matrix(s->backend, &p, !dnl_is_constant(s, m->slot), l->steps * l->batch);
    m->stages = m->plan.a != DNL_READ_IN_PLACE;
    if (m->stages)
        dnl_build_whole_packer(s, &m->rows, &p, &m->plan, DNL_SLOT_A);
    if (m->plan.b != DNL_READ_IN_PLACE) {
        dnl_build_whole_packer(s, &m->weights, &p, &m->plan, DNL_SLOT_B);
        m->packed_bytes = dnl_packed_bytes(&m->weights, p.n);
    }
    dnl_choose_strips(s->backend->cpu, &p, m);
    m->warms = use->to == DNL_SHEET_HIDDEN && sheets->cold_count > 0;
    dnl_aim_matrix(l, sheets, use, m);
    dnl_build_matrix_kernels(s, sheets, &p, m);

    m->directions = l->directions;
    const dnl_tensor *weights = &s->operands[m->slot].tensor;
    m->source_offset = use->first * dnl_byte_stride(weights, weights->rank - 2);
    m->source_direction = dnl_byte_stride(weights, weights->rank - 3);
    if (dnl_is_constant(s, m->slot)) {
        m->packed = dnl_keep_buffer(s, l->directions * m->packed_bytes);
        dnl_add_stage(s, dnl_pack_constant_matrix, m, m->slot, 0);
    }
}

#endif

/* ================================================================================================
 * src/ops/rnn/walk.h
 * ============================================================================================= */

/* Takes one group of sequences through its steps, in one direction. Both passes are the same loops,
 * which the backward one runs from the last step to the first:
 *
 *     for each block of steps
 *         gather src                                gather diff_dst
 *         multiply by the weights
 *         for each step: its actions                for each step: its actions
 *                                                   multiply by the weights
 *         scatter to dst                            scatter to diff_src
 *
 * A sequence that has ended goes on from zeros, which keeps what it adds to any gradient zero. */
#ifndef DNL_OPS_RNN_WALK_H
#define DNL_OPS_RNN_WALK_H

enum { DNL_MAX_RNN_MATRICES = 3, DNL_MAX_ACTIONS = 5 };

/* The cycles of one step that repay another thread, which is awake from the step before. */
static const double dnl_cycles_a_share = 3000;

/* A part of a step: a product, or else a map over the sheets. */
typedef struct dnl_action {
    const dnl_rnn_matrix *matrix;
    dnl_kernel map;
    double cycles_a_row;
} dnl_action;

/* Copies between a user's tensor and a sheet. */
typedef struct dnl_ferry {
    dnl_kernel kernels[2]; /* for each direction */
    int slot, sheet;
    bool scatters;
    bool abreast; /* the kernels' rows are the sequences at one step, not the steps of a sequence */
    int64_t time, sequence, direction; /* the tensor's strides */
} dnl_ferry;

typedef struct dnl_recurrence {
    dnl_rnn_layer layer;
    dnl_sheets sheets;
    dnl_ferry gather, scatter;
    dnl_action actions[DNL_MAX_ACTIONS];
    int action_count, matrix_count;
    int before_cell; /* forward: the first actions, which do not need W x */
    /* Flips at each run of a single step. It is null if that would gain nothing. */
    dnl_atomic *turn;
    /* The sheets in use, of which the first `moving` have a row for each step. */
    int used[DNL_SHEETS], used_count, moving;
    /* Scratch: the live matrices, then each worker's sheets and its room to stage one. */
    int64_t packed_bytes, worker_bytes;
    int workers;
    bool directions_apart; /* they write different memory, and so are separate tasks */
    dnl_rnn_matrix matrices[DNL_MAX_RNN_MATRICES]; /* the first takes whole blocks */
} dnl_recurrence;

typedef struct dnl_rnn_job {
    const dnl_recurrence *r;
    const dnl_frame *frame;
    int64_t steps, batch;
    const int32_t *lengths;
    char *workspace;
    int helpers; /* the workers that may share one step */
    bool turned; /* it is a single step, and reads the weights from last to first */
} dnl_rnn_job;

/* A tiny cell's step takes some hundred cycles, so whatever can be is worked out before the first.
 * Of an action's operands, only the sheet in slot A may move from step to step. */
typedef struct dnl_ready_action {
    const dnl_kernel *kernel; /* null unless one call does it all */
    dnl_call *call;
    dnl_matrix_term from;
    int shares;
} dnl_ready_action;

typedef struct dnl_rnn_walk {
    const dnl_recurrence *r;
    const dnl_rnn_job *job;
    int64_t direction, first; /* the group's first sequence */
    int64_t step;
    char *scratch;
    dnl_call call; /* its rows are the group's, and its slots the sheets at the current step */
    dnl_ready_action ready[DNL_MAX_ACTIONS];
    dnl_call products[DNL_MAX_RNN_MATRICES];
} dnl_rnn_walk;

static inline bool dnl_runs_reversed(const dnl_rnn_layer *l, int64_t direction)
{
    return direction == 1 || l->direction == DNL_REVERSED;
}

static inline int64_t dnl_length_of(const dnl_rnn_walk *w, int64_t row)
{
    return w->job->lengths ? w->job->lengths[w->first + row] : w->job->steps;
}

/* ---- Actions --------------------------------------------------------------------------------- */

static inline int dnl_shares_for(const dnl_rnn_job *job, double cycles, int64_t most)
{
    if (job->helpers == 1)
        return 1;
    most = dnl_min(job->helpers, most);
    return (int)dnl_max(dnl_min((int64_t)(cycles / dnl_cycles_a_share), most), 1);
}

/* Sets up the call for a matrix's first strip, on the sheets as they now are. */
static dnl_ready_action dnl_ready_product(dnl_rnn_walk *w, const dnl_rnn_matrix *m, int64_t rows)
{
    dnl_call *call = &w->products[m - w->r->matrices];
    call->rows = rows;
    for (int slot = 0; slot < DNL_MATRIX_SLOTS; slot++)
        call->slot[slot] =
            m->term[slot].sheet ? w->call.slot[m->term[slot].sheet] + m->term[slot].offset : NULL;
    call->slot[DNL_SLOT_B] = dnl_find_matrix(m, w->job->frame, w->direction);
    dnl_ready_action ready = {m->strips == 1 && !m->stages && !m->warms ? &m->kernels[1] : NULL,
                              call, m->term[DNL_SLOT_A],
                              dnl_shares_for(w->job, m->cycles_a_row * (double)rows, m->strips)};
    return ready;
}

static void dnl_ready_actions(dnl_rnn_walk *w)
{
    int64_t rows = w->call.rows;
    for (int i = 0; i < w->r->action_count; i++) {
        const dnl_action *action = &w->r->actions[i];
        int shares = dnl_shares_for(w->job, action->cycles_a_row * (double)rows, rows);
        dnl_ready_action map = {
            shares == 1 ? &action->map : NULL, &w->call, {DNL_SHEET_HIDDEN, 0, 0}, shares};
        w->ready[i] = action->matrix ? dnl_ready_product(w, action->matrix, rows) : map;
    }
}

/* The backward cell waits for the workspace, and a product does not. So a step's product fetches
 * what the next cell will need. This gives the first of so many parts of that. */
static int dnl_list_cold_rows(const dnl_rnn_walk *w, int64_t parts, dnl_region *cold)
{
    const dnl_sheets *sheets = &w->r->sheets;
    int count = w->step > 0 ? sheets->cold_count : 0;
    for (int i = 0; i < count; i++) {
        int64_t bytes = w->call.rows * sheets->sheet[sheets->cold[i]].row;
        dnl_region region = {w->call.slot[sheets->cold[i]] - bytes, bytes / parts, 0, 1};
        cold[i] = region;
    }
    return count;
}

static void dnl_multiply_sheet(const dnl_rnn_walk *w, const dnl_rnn_matrix *m,
                               const dnl_ready_action *ready, bool descending)
{
    dnl_call *call = ready->call;
    if (m->stages) {
        char *staged = w->scratch + w->r->sheets.scratch_bytes;
        dnl_pack(&m->rows, call->slot[DNL_SLOT_A], staged, call->rows, m->rows.k);
        call->slot[DNL_SLOT_A] = staged;
    }
    dnl_region cold[DNL_SHEETS];
    dnl_matrix_job job = {m,          call, ready->shares,
                          descending, cold, m->warms ? dnl_list_cold_rows(w, m->strips, cold) : 0};
    dnl_spread(w->job->frame, job.shares, job.shares, dnl_multiply_share, &job);
}

/* The product with the input's weights, for a block of steps. */
static void dnl_multiply_block(dnl_rnn_walk *w, int64_t steps)
{
    dnl_ready_action ready = dnl_ready_product(w, w->r->matrices, steps * w->call.rows);
    if (ready.kernel)
        dnl_call_kernel(ready.kernel, ready.call);
    else
        dnl_multiply_sheet(w, w->r->matrices, &ready, w->job->turned);
}

typedef struct dnl_cell_job {
    const dnl_rnn_walk *walk;
    const dnl_kernel *map;
    int shares;
} dnl_cell_job;

static void dnl_cell_share(void *context, int64_t share, int worker)
{
    const dnl_cell_job *job = (const dnl_cell_job *)context;
    const dnl_recurrence *r = job->walk->r;
    const dnl_call *whole = &job->walk->call;
    int64_t first = whole->rows * share / job->shares;
    dnl_call call;
    (void)worker;
    call.rows = whole->rows * (share + 1) / job->shares - first;
    DNL_ROLLED
    for (int i = 0; i < r->used_count; i++)
        call.slot[r->used[i]] = whole->slot[r->used[i]] + first * r->sheets.sheet[r->used[i]].row;
    dnl_call_kernel(job->map, &call);
}

static void dnl_take_large_action(const dnl_rnn_walk *w, int index, bool descending)
{
    const dnl_action *action = &w->r->actions[index];
    dnl_cell_job job = {w, &action->map, w->ready[index].shares};
    if (action->matrix)
        dnl_multiply_sheet(w, action->matrix, &w->ready[index], descending);
    else
        dnl_spread(w->job->frame, job.shares, job.shares, dnl_cell_share, &job);
}

static inline void dnl_take_actions(dnl_rnn_walk *w, int first, int end, bool descending)
{
    for (int i = first; i < end; i++) {
        const dnl_ready_action *ready = &w->ready[i];
        ready->call->slot[DNL_SLOT_A] = w->call.slot[ready->from.sheet] + ready->from.offset;
        if (ready->kernel)
            dnl_call_kernel(ready->kernel, ready->call);
        else
            dnl_take_large_action(w, i, descending);
    }
}

/* ---- The user's tensors ---------------------------------------------------------------------- */

typedef enum dnl_state_move { DNL_CLEAR_STATE, DNL_TAKE_STATE, DNL_GIVE_STATE } dnl_state_move;

static inline void dnl_move_state(const dnl_rnn_walk *w, int64_t row, dnl_state_move move)
{
    const dnl_rnn_layer *l = &w->r->layer;
    int64_t index = w->direction * l->batch + w->first + row;
    for (int i = 0; i < 2 && l->taken[i]; i++) {
        const dnl_sheet *sheet = &w->r->sheets.sheet[DNL_SHEET_HIDDEN + i];
        char *own = w->call.slot[DNL_SHEET_HIDDEN + i] + row * sheet->row;
        char *user = w->job->frame->call.slot[move == DNL_GIVE_STATE ? l->given[i] : l->taken[i]];
        int64_t bytes = 4 * sheet->width;
        if (move == DNL_CLEAR_STATE)
            memset(own, 0, (size_t)sheet->row);
        else if (user && move == DNL_TAKE_STATE)
            memcpy(own, user + index * bytes, (size_t)bytes);
        else if (user)
            memcpy(user + index * bytes, own, (size_t)bytes);
    }
}

/* Starts and ends sequences at the boundary before step `at`. `opens` if it is the walk's first. */
static void dnl_cross_boundary(const dnl_rnn_walk *w, int64_t at, bool opens)
{
    bool backward = w->r->layer.backward;
    for (int64_t row = 0; row < w->call.rows; row++) {
        int64_t length = dnl_length_of(w, row);
        if (opens)
            dnl_move_state(w, row, DNL_CLEAR_STATE);
        if (at == (backward ? length : 0))
            dnl_move_state(w, row, DNL_TAKE_STATE);
        if (at == (backward ? 0 : length))
            dnl_move_state(w, row, DNL_GIVE_STATE);
        if (!backward && at >= length && at < w->job->steps)
            dnl_move_state(w, row, DNL_CLEAR_STATE);
    }
}

/* The sequences that each call moves. Those with lengths of their own go one by one. */
static inline int64_t dnl_ferry_load(const dnl_rnn_walk *w, const dnl_ferry *f)
{
    return f->abreast && !w->job->lengths ? w->call.rows : 1;
}

/* Copies `count` steps of one load. A kernel that goes along the steps expects them a whole group
 * apart in the sheet, so a smaller group takes a call for each. */
static void dnl_ferry_steps(const dnl_rnn_walk *w, const dnl_ferry *f, char *own, char *user,
                            int64_t count)
{
    int64_t own_step = w->call.rows * w->r->sheets.sheet[f->sheet].row;
    int64_t user_step = dnl_runs_reversed(&w->r->layer, w->direction) ? -f->time : f->time;
    dnl_call call;
    int64_t steps = !f->abreast && w->call.rows == w->r->sheets.group ? count : 1;
    call.rows = steps * dnl_ferry_load(w, f);
    for (int64_t i = 0; i < count; i += steps) {
        call.slot[f->scatters ? DNL_SLOT_A : DNL_SLOT_DST] = own + i * own_step;
        call.slot[f->scatters ? DNL_SLOT_DST : DNL_SLOT_A] = user + i * user_step;
        dnl_call_kernel(&f->kernels[w->direction], &call);
    }
}

/* Moves a block. The steps after a sequence's end are zeros, and go to the times after it. */
static void dnl_ferry_block(const dnl_rnn_walk *w, const dnl_ferry *f, int64_t first, int64_t end)
{
    bool reversed = dnl_runs_reversed(&w->r->layer, w->direction);
    int64_t row_bytes = w->r->sheets.sheet[f->sheet].row, step_bytes = w->call.rows * row_bytes;
    char *tensor = w->job->frame->call.slot[f->slot] + w->direction * f->direction;
    for (int64_t row = 0; row < w->call.rows; row += dnl_ferry_load(w, f)) {
        int64_t length = dnl_length_of(w, row), cut = dnl_min(dnl_max(length, first), end);
        char *own = w->call.slot[f->sheet] + row * row_bytes;
        char *user = tensor + (w->first + row) * f->sequence;
        if (cut > first)
            dnl_ferry_steps(w, f, own, user + (reversed ? length - 1 - first : first) * f->time,
                            cut - first);
        DNL_ROLLED
        for (int64_t step = cut; step < end; step++)
            memset(own + (step - first) * step_bytes, 0, (size_t)row_bytes);
        if (f->scatters && cut < end)
            dnl_ferry_steps(w, f, own + (cut - first) * step_bytes,
                            user + (reversed ? w->job->steps + length - 1 - cut : cut) * f->time,
                            end - cut);
    }
}

/* ---- Blocks ---------------------------------------------------------------------------------- */

/* Points the sheets at the first step of a block. */
static void dnl_aim_sheets(dnl_rnn_walk *w, int64_t step)
{
    const dnl_recurrence *r = w->r;
    w->step = step;
    DNL_ROLLED
    for (int i = 0; i < r->used_count; i++) {
        int name = r->used[i];
        const dnl_sheet *sheet = &r->sheets.sheet[name];
        char *start = w->scratch;
        if (sheet->span == DNL_SHARED_ROW)
            start = w->job->frame->call.slot[r->layer.parameter[name - DNL_SHEET_PARAMETERS]];
        if (sheet->span == DNL_EVERY_STEP)
            start =
                w->job->workspace + (w->first * w->job->steps + step * w->call.rows) * sheet->row;
        w->call.slot[name] = start + sheet->offset + w->direction * sheet->direction;
    }
}

static inline void dnl_advance_sheets(dnl_rnn_walk *w, int64_t steps)
{
    const dnl_recurrence *r = w->r;
    w->step += steps;
    DNL_ROLLED
    for (int i = 0; i < r->moving; i++)
        w->call.slot[r->used[i]] += steps * w->call.rows * r->sheets.sheet[r->used[i]].row;
}

/* In a run of a single step, R h need not follow W x. Every other run puts it first, and so starts
 * with the weights that the run before left in the cache. */
static void dnl_forward_block(dnl_rnn_walk *w, int64_t first, int64_t end)
{
    const dnl_recurrence *r = w->r;
    int early = w->job->turned ? r->before_cell : 0;
    dnl_ferry_block(w, &r->gather, first, end);
    if (first == 0)
        dnl_cross_boundary(w, 0, true);
    dnl_take_actions(w, 0, early, true);
    dnl_multiply_block(w, end - first);
    for (int64_t step = first; step < end; step++) {
        if (step > 0 && w->job->lengths)
            dnl_cross_boundary(w, step, false);
        dnl_take_actions(w, early, r->action_count, step & 1);
        dnl_advance_sheets(w, 1);
    }
    dnl_advance_sheets(w, first - end);
    dnl_ferry_block(w, &r->scatter, first, end);
}

static void dnl_backward_block(dnl_rnn_walk *w, int64_t first, int64_t end)
{
    const dnl_recurrence *r = w->r;
    dnl_ferry_block(w, &r->gather, first, end);
    dnl_advance_sheets(w, end - first);
    for (int64_t step = end; step > first; step--) {
        if (step == w->job->steps || w->job->lengths)
            dnl_cross_boundary(w, step, step == w->job->steps);
        dnl_advance_sheets(w, -1);
        dnl_take_actions(w, 0, r->action_count, step & 1);
    }
    if (w->job->frame->call.slot[DNL_SLOT_DST]) {
        dnl_multiply_block(w, end - first);
        dnl_ferry_block(w, &r->scatter, first, end);
    }
}

static void dnl_walk_steps(dnl_rnn_walk *w)
{
    int64_t steps = w->job->steps, block = w->r->sheets.block;
    int64_t blocks = steps <= block ? 1 : dnl_div_up(steps, block);
    bool backward = w->r->layer.backward;
    for (int64_t i = 0; i < blocks; i++) {
        int64_t first = (backward ? blocks - 1 - i : i) * block;
        dnl_aim_sheets(w, first);
        if (i == 0)
            dnl_ready_actions(w);
        if (steps > 0 && backward)
            dnl_backward_block(w, first, dnl_min(first + block, steps));
        else if (steps > 0)
            dnl_forward_block(w, first, dnl_min(first + block, steps));
    }
    dnl_cross_boundary(w, backward ? 0 : steps, steps == 0);
}

static void dnl_rnn_task(void *context, int64_t task, int worker)
{
    const dnl_rnn_job *job = (const dnl_rnn_job *)context;
    const dnl_recurrence *r = job->r;
    int64_t groups = job->batch <= r->sheets.group ? 1 : dnl_div_up(job->batch, r->sheets.group);
    dnl_rnn_walk w;
    w.r = r;
    w.job = job;
    w.first = dnl_next_digit(&task, groups) * r->sheets.group;
    w.scratch = job->frame->scratch + r->packed_bytes + worker * r->worker_bytes;
    w.call.rows = dnl_min(r->sheets.group, job->batch - w.first);
    int64_t end = r->directions_apart ? task + 1 : r->layer.directions;
    for (w.direction = task; w.direction < end; w.direction++)
        dnl_walk_steps(&w);
}

#endif

/* ================================================================================================
 * src/ops/rnn/gradients.h
 * ============================================================================================= */

/* The gradients of a recurrent layer's parameters. Once the walk has left the gradient of every
 * product in the workspace, each is that of an inner product whose batch is all the steps of all
 * the sequences. A bias is the weight of an input that is always 1. */
#ifndef DNL_OPS_RNN_GRADIENTS_H
#define DNL_OPS_RNN_GRADIENTS_H

typedef struct dnl_rnn_gradient {
    const dnl_recurrence *r;
    dnl_op *op;
    int slot, factor, gradient; /* the last two are sheets, and the factor may be none */
    int64_t first;              /* the parameter's row, and the gradient's column */
    int64_t row, direction;     /* the parameter's strides */
} dnl_rnn_gradient;

static inline char *dnl_rnn_workspace(const dnl_rnn_layer *l, const dnl_frame *frame)
{
    return l->workspace ? dnl_align(frame->call.slot[l->workspace], DNL_CACHE_LINE) : NULL;
}

static void dnl_run_rnn_gradient(const void *plan, const dnl_frame *frame)
{
    static const float one = 1;
    const dnl_rnn_gradient *g = (const dnl_rnn_gradient *)plan;
    const dnl_rnn_layer *l = &g->r->layer;
    const dnl_sheet *factor = &g->r->sheets.sheet[g->factor];
    const dnl_sheet *gradient = &g->r->sheets.sheet[g->gradient];
    const char *workspace = dnl_rnn_workspace(l, frame);
    dnl_args args;
    DNL_CLEAR(args);
    args.scratch = frame->scratch;
    args.scratch_bytes = g->op->info.scratch_bytes;
    for (int64_t i = 0; i < l->directions && frame->call.slot[g->slot]; i++) {
        args.src =
            g->factor ? workspace + factor->offset + i * factor->direction : (const char *)&one;
        args.diff_dst = workspace + gradient->offset + i * gradient->direction + 4 * g->first;
        args.diff_weights = frame->call.slot[g->slot] + i * g->direction + g->first * g->row;
        (void)dnl_execute(g->op, &args, frame->batch * frame->length, 0);
    }
}

/* Adds the stage for a parameter's rows from use->first on. use->from is the factor that they
 * multiplied, and use->to the gradient of the result. */
DNL_COLD static void dnl_add_rnn_gradient(dnl_setup *s, const dnl_recurrence *r,
                                          const dnl_matrix_use *use)
{
    const dnl_rnn_layer *l = &r->layer;
    int slot = l->gradient[use->weights];
    dnl_rnn_gradient *g = slot ? (dnl_rnn_gradient *)dnl_keep(s, sizeof *g) : NULL;
    if (!g)
        return;
    const dnl_tensor *tensor = &s->operands[slot].tensor;
    const dnl_sheet *factor = &r->sheets.sheet[use->from], *gradient = &r->sheets.sheet[use->to];
    int rows = tensor->rank - (use->from ? 2 : 1);
    int64_t batch = l->steps * l->batch, inputs = use->from ? factor->width : 1;
    dnl_inner_product_desc desc;
    DNL_CLEAR(desc);
    desc.pass = DNL_BACKWARD_WEIGHTS;
    desc.src = DNL_STRIDED(DNL_TENSOR(DNL_F32, batch, inputs), factor->row / 4, 1);
    desc.weights = DNL_STRIDED(DNL_TENSOR(tensor->type, use->count, inputs), tensor->strides[rows],
                               tensor->strides[tensor->rank - 1]);
    desc.dst = DNL_STRIDED(DNL_TENSOR(DNL_F32, batch, use->count), gradient->row / 4, 1);
    desc.dynamic = l->dynamic && batch > 0;
    desc.options = *s->options;
    desc.options.caller_scratch = true;
    desc.options.math =
        use->from && dnl_may_narrow(s, l, tensor->type) ? DNL_MATH_BF16 : DNL_MATH_STRICT;

    g->r = r;
    g->slot = slot;
    g->factor = use->from;
    g->gradient = use->to;
    g->first = use->first;
    g->row = dnl_byte_stride(tensor, rows);
    g->direction = dnl_byte_stride(tensor, rows - 1);
    g->op = dnl_inner_product(&desc, NULL);
    if (!g->op) { /* its descriptor is valid, so only memory can be lacking */
        s->op->arena.failed = true;
        return;
    }
    if (g->op->fallback)
        s->op->fallback = g->op->fallback;
    g->op->part = s->op->part;
    s->op->part = g->op;
    dnl_add_stage(s, dnl_run_rnn_gradient, g, DNL_NO_SLOT, (int64_t)g->op->info.scratch_bytes);
}

DNL_COLD static void dnl_add_rnn_gradients(dnl_setup *s, const dnl_recurrence *r)
{
    const dnl_rnn_layer *l = &r->layer;
    int64_t gates = l->gates * l->hidden, direct = dnl_rows_on_hidden(l);
    int recurrent = dnl_recurrent_gradient_sheet(l);
    const dnl_matrix_use uses[] = {
        {DNL_SHEET_INPUT, DNL_SHEET_DIFF_GATES, 0, DNL_RNN_WEIGHTS, 0, gates},
        {DNL_SHEET_OLD_HIDDEN, recurrent, 0, DNL_RNN_RECURRENT, 0, direct},
        {DNL_SHEET_INNER, recurrent, 0, DNL_RNN_RECURRENT, direct, gates - direct},
        {DNL_SHEET_INNER, DNL_SHEET_DIFF_PROJECTED, 0, DNL_RNN_PROJECTION, 0, l->width},
        {DNL_NO_SHEET, DNL_SHEET_DIFF_GATES, 0, DNL_RNN_BIAS, 0, gates},
        {DNL_NO_SHEET, recurrent, 0, DNL_RNN_RECURRENT_BIAS, 0, gates},
        {DNL_NO_SHEET, DNL_SHEET_DIFF_PEEPHOLES, 0, DNL_RNN_PEEPHOLES, 0, 3 * l->hidden},
    };
    for (int i = 0; i < DNL_COUNT(uses); i++)
        if (uses[i].count > 0)
            dnl_add_rnn_gradient(s, r, &uses[i]);
}

#endif

/* ================================================================================================
 * src/ops/rnn/rnn.h
 * ============================================================================================= */

/* dnl_rnn: lists the actions of each cell's step, and shares the walks among the threads. */
#ifndef DNL_OPS_RNN_RNN_H
#define DNL_OPS_RNN_RNN_H

/* ---- Running --------------------------------------------------------------------------------- */

static dnl_status dnl_admit_rnn(const dnl_op *op, const dnl_args *args, const dnl_frame *frame)
{
    const dnl_rnn_args *rnn = args->rnn; /* never null in training, since it has the workspace */
    bool dynamic = op->max_batch != DNL_NOT_DYNAMIC;
    int64_t steps = dynamic ? frame->length : op->info.dst.shape[0];
    int64_t batch = dynamic ? frame->batch : op->info.dst.shape[1];
    for (int64_t i = 0; rnn && rnn->lengths && i < batch; i++)
        if (rnn->lengths[i] < 0 || rnn->lengths[i] > steps)
            return DNL_BAD_SIZE;
    size_t bytes = op->info.workspace_bytes;
    if (!rnn || bytes == 0)
        return DNL_OK;
    if (rnn->workspace_bytes < bytes)
        return DNL_SMALL_SCRATCH;
    bool meets = dnl_meets_a_tensor(op, frame, rnn->workspace, bytes, DNL_RNN_FIELD(workspace));
    return meets ? DNL_ALIASED : DNL_OK;
}

static void dnl_pack_live_matrix(void *context, int64_t task, int worker)
{
    const dnl_rnn_job *job = (const dnl_rnn_job *)context;
    const dnl_rnn_matrix *m = &job->r->matrices[dnl_next_digit(&task, job->r->matrix_count)];
    (void)worker;
    bool used = m != job->r->matrices || job->frame->call.slot[DNL_SLOT_DST];
    if (used && !m->packed && m->packed_bytes)
        dnl_pack_matrix(m, job->frame->call.slot[m->slot], job->frame->scratch + m->packed_offset,
                        task);
}

static int64_t dnl_rnn_tasks(const dnl_recurrence *r, int64_t batch)
{
    return dnl_div_up(batch, r->sheets.group) * (r->directions_apart ? r->layer.directions : 1);
}

/* Threads take whole walks, unless more of them could share a step. Failing both, they may share a
 * block's product. Their work must repay the bytes that then pass between cores: that product's
 * inputs and results, and the `fresh` weights that only the caller has in its cache. */
static int dnl_choose_walkers(dnl_rnn_job *job, int64_t tasks, int64_t fresh)
{
    const double passing = 0.5; /* cycles for a byte */
    const dnl_recurrence *r = job->r;
    double block = r->matrices[0].cycles_a_row, step = 0;
    double rows = (double)(job->steps * job->batch * r->layer.directions);
    DNL_ROLLED
    for (int i = 0; i < r->action_count; i++)
        step += r->actions[i].cycles_a_row;
    job->helpers = dnl_workers_for((block + step) * rows - passing * (double)fresh, r->workers);
    int walkers = (int)dnl_min(job->helpers, tasks);
    step *= (double)dnl_min(job->batch, r->sheets.group);
    if (walkers < dnl_shares_for(job, step, job->helpers))
        return 1;
    int64_t row = r->sheets.sheet[DNL_SHEET_INPUT].row + r->sheets.sheet[DNL_SHEET_GATES].row;
    if (walkers > 1 || block < passing * (double)row)
        job->helpers = 1;
    return walkers;
}

static void dnl_run_recurrence(const void *plan, const dnl_frame *frame)
{
    const dnl_recurrence *r = (const dnl_recurrence *)plan;
    const dnl_rnn_layer *l = &r->layer;
    dnl_rnn_job job = {r,
                       frame,
                       l->dynamic ? frame->length : l->steps,
                       l->dynamic ? frame->batch : l->batch,
                       (const int32_t *)(const void *)frame->call.slot[l->lengths],
                       dnl_rnn_workspace(l, frame),
                       1,
                       false};
    if (r->turn && job.steps == 1) {
        job.turned = dnl_atomic_load(r->turn);
        dnl_atomic_store(r->turn, !job.turned);
    }
    const double packed_a_cycle = 16; /* bytes */
    int packers = dnl_workers_for((double)r->packed_bytes / packed_a_cycle, r->workers);
    if (r->packed_bytes > 0)
        dnl_spread(frame, packers, (int64_t)r->matrix_count * l->directions, dnl_pack_live_matrix,
                   &job);
    int64_t tasks = dnl_rnn_tasks(r, job.batch);
    int64_t fresh = packers == 1 ? r->packed_bytes : 0;
    int walkers = r->workers > 1 ? dnl_choose_walkers(&job, tasks, fresh) : 1;
    dnl_spread(frame, walkers, tasks, dnl_rnn_task, &job);
}

/* ---- Actions --------------------------------------------------------------------------------- */

DNL_COLD static const dnl_rnn_matrix *dnl_add_matrix(dnl_setup *s, dnl_recurrence *r,
                                                     const dnl_matrix_use *use)
{
    dnl_rnn_matrix *m = &r->matrices[r->matrix_count++];
    dnl_build_matrix(s, &r->layer, &r->sheets, use, m);
    if (!m->packed) {
        m->packed_offset = r->packed_bytes;
        r->packed_bytes += m->directions * m->packed_bytes;
    }
    int64_t staged = m->stages ? dnl_packed_bytes(&m->rows, m->rows.lines) : 0;
    r->worker_bytes = dnl_max(r->worker_bytes, r->sheets.scratch_bytes + staged);
    return m;
}

static void dnl_then_multiply(dnl_setup *s, dnl_recurrence *r, const dnl_matrix_use *use)
{
    dnl_action *action = &r->actions[r->action_count++];
    action->matrix = dnl_add_matrix(s, r, use);
    action->cycles_a_row = action->matrix->cycles_a_row;
}

DNL_COLD static void dnl_then_map(dnl_setup *s, dnl_recurrence *r, dnl_cell_body *body,
                                  int64_t cols)
{
    dnl_action *action = &r->actions[r->action_count++];
    dnl_program program = dnl_new_program(s);
    dnl_cell_writer writer = {&program, &r->layer, &r->sheets};
    body(&writer);
    dnl_kernel_desc desc;
    DNL_CLEAR(desc);
    desc.method = DNL_METHOD_MAP;
    desc.rows = r->sheets.group;
    desc.cols = cols;
    desc.row_counts = desc.rows == 1 ? DNL_ROWS_EXACT : DNL_ROWS_ANY;
    desc.program = &program;
    for (int name = DNL_SHEET_HIDDEN; name < DNL_SHEETS; name++) {
        const dnl_sheet *sheet = &r->sheets.sheet[name];
        dnl_layout layout = {sheet->row, sheet->col, sheet->width == cols};
        desc.layout[name] = layout;
    }
    s->backend->build(s->backend, &desc, &action->map);
    action->cycles_a_row =
        dnl_cycles_a_lane_step * program.count * (double)dnl_div_up(cols, s->backend->lanes);
}

DNL_COLD static void dnl_add_forward_actions(dnl_setup *s, dnl_recurrence *r)
{
    const dnl_rnn_layer *l = &r->layer;
    int64_t gates = l->gates * l->hidden, direct = dnl_rows_on_hidden(l);
    int bias = dnl_parameter_sheet(DNL_RNN_BIAS);
    int other = dnl_parameter_sheet(DNL_RNN_RECURRENT_BIAS);
    dnl_matrix_use input = {DNL_SHEET_INPUT, DNL_SHEET_GATES, bias, DNL_RNN_WEIGHTS, 0, gates};
    dnl_matrix_use state = {DNL_SHEET_HIDDEN, DNL_SHEET_SUMS, other, DNL_RNN_RECURRENT, 0, direct};
    dnl_matrix_use reset = {DNL_SHEET_INNER,   DNL_SHEET_SUMS, other,
                            DNL_RNN_RECURRENT, direct,         l->hidden};
    dnl_matrix_use project = {DNL_SHEET_INNER, DNL_SHEET_HIDDEN, 0, DNL_RNN_PROJECTION, 0,
                              l->width};

    dnl_add_matrix(s, r, &input);
    if (l->training)
        dnl_then_map(s, r, dnl_save_hidden, l->width);
    dnl_then_multiply(s, r, &state);
    r->before_cell = r->action_count;
    if (4 * gates * (l->inputs + l->width) > s->backend->cpu->l1_bytes)
        r->turn = (dnl_atomic *)dnl_keep(s, DNL_CACHE_LINE); /* threads only read the other lines */
    if (l->reset_first) {
        dnl_then_map(s, r, dnl_gru_reset, l->hidden);
        dnl_then_multiply(s, r, &reset);
    }
    dnl_then_map(s, r,
                 l->cell == DNL_CELL_LSTM  ? dnl_lstm_cell
                 : l->reset_first          ? dnl_gru_after_reset
                 : l->cell == DNL_CELL_GRU ? dnl_gru_cell
                                           : dnl_plain_cell,
                 l->hidden);
    if (l->has_projection) {
        dnl_then_multiply(s, r, &project);
        dnl_then_map(s, r, dnl_output_hidden, l->width);
    }
}

DNL_COLD static void dnl_add_backward_actions(dnl_setup *s, dnl_recurrence *r)
{
    const dnl_rnn_layer *l = &r->layer;
    int64_t gates = l->gates * l->hidden, direct = dnl_rows_on_hidden(l);
    int from = dnl_recurrent_gradient_sheet(l);
    int bypass = l->cell == DNL_CELL_GRU ? DNL_SHEET_CELL : 0;
    dnl_matrix_use input = {
        DNL_SHEET_DIFF_GATES, DNL_SHEET_DIFF_INPUT, 0, DNL_RNN_WEIGHTS, 0, gates};
    dnl_matrix_use state = {from, DNL_SHEET_HIDDEN, bypass, DNL_RNN_RECURRENT, 0, direct};
    dnl_matrix_use reset = {from, DNL_SHEET_SUMS, 0, DNL_RNN_RECURRENT, direct, l->hidden};
    dnl_matrix_use project = {
        DNL_SHEET_DIFF_PROJECTED, DNL_SHEET_SUMS, 0, DNL_RNN_PROJECTION, 0, l->width};

    dnl_add_matrix(s, r, &input);
    if (l->has_projection) {
        dnl_then_map(s, r, dnl_projection_back, l->width);
        dnl_then_multiply(s, r, &project);
    }
    dnl_then_map(s, r,
                 l->cell == DNL_CELL_LSTM  ? dnl_lstm_cell_back
                 : l->cell == DNL_CELL_GRU ? dnl_gru_cell_back
                                           : dnl_plain_cell_back,
                 l->hidden);
    if (l->reset_first) {
        dnl_then_multiply(s, r, &reset);
        dnl_then_map(s, r, dnl_gru_reset_back, l->hidden);
    }
    dnl_then_multiply(s, r, &state);
}

/* ---- Creating -------------------------------------------------------------------------------- */

/* Where the two directions share a tensor's elements, the second adds to what the first wrote. */
DNL_COLD static void dnl_build_ferry(dnl_setup *s, const dnl_recurrence *r, int slot, int name,
                                     dnl_ferry *f)
{
    const dnl_tensor *tensor = &s->operands[slot].held;
    const dnl_sheet *sheet = &r->sheets.sheet[name];
    f->slot = slot;
    f->sheet = name;
    f->scatters = slot == DNL_SLOT_DST;
    f->abreast = r->sheets.group > r->sheets.block;
    f->time = dnl_byte_stride(tensor, 0);
    f->sequence = dnl_byte_stride(tensor, 1);
    f->direction = r->layer.direction == DNL_BOTH_CONCATENATED && name == DNL_SHEET_OUTPUT
                       ? sheet->width * dnl_byte_stride(tensor, 2)
                       : 0;
    dnl_post sum = dnl_sum(1);
    for (int i = 0; i < r->layer.directions; i++) {
        dnl_type from = f->scatters ? DNL_F32 : tensor->type;
        dnl_output out = dnl_plain_output(s, from, f->scatters ? tensor->type : DNL_F32);
        out.post[0] = f->scatters && i == 1 && !r->directions_apart ? &sum : NULL;
        dnl_program program = dnl_new_program(s);
        dnl_write_output(&program, &out, dnl_lane_load(&program, dnl_place_of(DNL_SLOT_A, from)));
        int64_t step = dnl_runs_reversed(&r->layer, i) ? -f->time : f->time;
        dnl_layout user = {f->abreast ? f->sequence : step, dnl_byte_stride(tensor, 2), false};
        dnl_layout own = {(f->abreast ? 1 : r->sheets.group) * sheet->row, 4, true};
        dnl_kernel_desc desc;
        DNL_CLEAR(desc);
        desc.method = DNL_METHOD_MAP;
        desc.rows = dnl_max(r->sheets.group, r->sheets.block);
        desc.cols = sheet->width;
        desc.program = &program;
        desc.layout[DNL_SLOT_A] = f->scatters ? own : user;
        desc.layout[DNL_SLOT_DST] = f->scatters ? user : own;
        s->backend->build(s->backend, &desc, &f->kernels[i]);
    }
}

DNL_COLD static void dnl_list_used_sheets(dnl_recurrence *r)
{
    for (int moves = 1; moves >= 0; moves--) {
        r->moving = r->used_count;
        for (int name = DNL_SHEET_HIDDEN; name < DNL_SHEETS; name++) {
            dnl_sheet_span span = r->sheets.sheet[name].span;
            if (span != DNL_UNUSED && (span == DNL_ONE_BLOCK || span == DNL_EVERY_STEP) == moves)
                r->used[r->used_count++] = name;
        }
    }
}

/* It tells of the product with the recurrent weights. */
static void dnl_report_recurrence(dnl_info *info, const dnl_recurrence *r, int64_t tasks)
{
    const dnl_rnn_matrix *step = &r->matrices[r->layer.backward ? r->matrix_count - 1 : 1];
    dnl_plan plan = step->plan;
    plan.mc = r->sheets.group;
    plan.nc = step->strip_cols;
    plan.kc = r->layer.backward ? dnl_rows_on_hidden(&r->layer) : r->layer.width;
    plan.splits = 1;
    dnl_report_plan(info, &plan, tasks);
}

DNL_COLD static bool dnl_rnn_recipe(dnl_setup *s, const void *desc)
{
    dnl_op *op = s->op;
    dnl_recurrence *r = (dnl_recurrence *)dnl_keep(s, sizeof *r);
    dnl_rnn_layer *l = r ? &r->layer : NULL;
    if (!r || !dnl_add_rnn_layer(s, (const dnl_rnn_desc *)desc, l) ||
        !dnl_plan_sheets(s, l, &r->sheets))
        return false;
    if (l->dynamic) {
        op->max_batch = l->batch;
        op->max_length = l->steps;
    }
    if (l->training) {
        op->info.workspace_bytes = (size_t)r->sheets.workspace_bytes + DNL_CACHE_LINE - 1;
        /* A column, so that dnl_part_in_use takes it whole. */
        dnl_tensor workspace = DNL_TENSOR(DNL_U8, op->info.workspace_bytes, 1);
        l->workspace = dnl_add_tensor(s, &workspace, DNL_RNN_FIELD(workspace));
        s->operands[l->workspace].output = true;
    } else {
        dnl_add_absent(s, DNL_RNN_FIELD(workspace));
    }
    op->admit = dnl_admit_rnn;
    r->workers = s->workers;
    r->directions_apart = l->direction == DNL_BOTH_CONCATENATED && !l->backward;
    dnl_list_used_sheets(r);
    dnl_build_ferry(s, r, l->read, l->backward ? DNL_SHEET_OUTPUT : DNL_SHEET_INPUT, &r->gather);
    dnl_build_ferry(s, r, DNL_SLOT_DST, l->backward ? DNL_SHEET_DIFF_INPUT : DNL_SHEET_OUTPUT,
                    &r->scatter);
    if (l->backward)
        dnl_add_backward_actions(s, r);
    else
        dnl_add_forward_actions(s, r);

    int64_t tasks = dnl_rnn_tasks(r, l->batch);
    dnl_add_stage(s, dnl_run_recurrence, r, DNL_NO_SLOT,
                  r->packed_bytes + dnl_min(tasks, r->workers) * r->worker_bytes);
    if (l->backward)
        dnl_add_rnn_gradients(s, r);

    dnl_report_recurrence(&op->info, r, tasks);
    return true;
}

DNNL_LITE_API dnl_op *dnl_rnn(const dnl_rnn_desc *desc, dnl_error *error)
{
    return dnl_create("rnn", dnl_rnn_recipe, desc, desc ? &desc->options : NULL, error);
}

#endif

/* ================================================================================================
 * src/ops/brgemm.h
 * ============================================================================================= */

/* dnl_brgemm: a back end's product kernel, called directly. Only an A that must be converted first
 * brings in the driver, which then takes the terms one by one. */
#ifndef DNL_OPS_BRGEMM_H
#define DNL_OPS_BRGEMM_H

typedef struct dnl_brgemm_plan {
    dnl_kernel strided, list;
    int64_t rows; /* 0 if dst is empty */
    bool reads_factors, packed;
    dnl_footprint packed_b;
    dnl_contraction contraction;
} dnl_brgemm_plan;

/* ---- Calling --------------------------------------------------------------------------------- */

static inline dnl_status dnl_check_term(const dnl_op *op, const dnl_args *args, const void *a,
                                        const void *b)
{
    if (!op->brgemm->reads_factors)
        return DNL_OK;
    return !a || !b ? DNL_MISSING_POINTER : a == args->dst || b == args->dst ? DNL_ALIASED : DNL_OK;
}

/* The terms have no slots, so the run's own check of the caller's scratch does not see them. */
static dnl_status dnl_admit_terms(const dnl_op *op, const dnl_args *args, const dnl_frame *frame)
{
    const dnl_call *call = &frame->call;
    const dnl_route *route = &op->brgemm->contraction.route;
    size_t bytes = op->info.scratch_bytes;
    if (!args->scratch || args->scratch_bytes < bytes)
        return DNL_OK;
    const dnl_footprint *of_a = &op->footprints[route->a];
    const dnl_footprint *of_b =
        op->brgemm->packed ? &op->brgemm->packed_b : &op->footprints[route->b];
    for (int64_t i = 0; i < call->count; i++) {
        uintptr_t a = call->pairs ? (uintptr_t)call->pairs[i].a
                                  : (uintptr_t)args->src + (uintptr_t)(i * call->a_step);
        uintptr_t b = call->pairs ? (uintptr_t)call->pairs[i].b
                                  : (uintptr_t)args->weights + (uintptr_t)(i * call->b_step);
        if (dnl_block_meets(op, frame, args->scratch, bytes, of_a, a) ||
            dnl_block_meets(op, frame, args->scratch, bytes, of_b, b))
            return DNL_ALIASED;
    }
    return DNL_OK;
}

/* The frame's call has the terms: a list if it has pairs. */
static inline dnl_status dnl_call_brgemm(dnl_op *op, const dnl_args *args, dnl_frame *frame)
{
    dnl_call *call = &frame->call;
    if (!op || !args)
        return DNL_MISSING_POINTER;
    if (!op->brgemm || call->count < 0)
        return op->brgemm ? DNL_BAD_SIZE : DNL_INVALID;

    dnl_status status = dnl_bind(op, args, call->slot);
    call->slot[DNL_SLOT_A] = call->pairs ? NULL : (char *)args->src;
    call->slot[DNL_SLOT_B] = call->pairs ? NULL : (char *)args->weights;
    if (status == DNL_OK && !call->pairs && call->count > 0)
        status = dnl_check_term(op, args, args->src, args->weights);
    for (int64_t i = 0; call->pairs && i < call->count && status == DNL_OK; i++)
        status = dnl_check_term(op, args, call->pairs[i].a, call->pairs[i].b);
    call->rows = op->brgemm->rows;
    if (status != DNL_OK || call->rows == 0)
        return status;

    if (op->scratch_bytes > 0 && call->count > 0) {
        frame->batch = frame->length = 1;
        return dnl_run_stages(op, args, frame);
    }
    dnl_call_kernel(call->pairs ? &op->brgemm->list : &op->brgemm->strided, call);
    return DNL_OK;
}

DNNL_LITE_API dnl_status dnl_brgemm_strided(dnl_op *op, const dnl_args *args, int64_t count,
                                            int64_t a_step, int64_t b_step)
{
    dnl_frame frame;
    frame.call.count = count;
    frame.call.a_step = a_step;
    frame.call.b_step = b_step;
    frame.call.pairs = NULL;
    return dnl_call_brgemm(op, args, &frame);
}

DNNL_LITE_API dnl_status dnl_brgemm_list(dnl_op *op, const dnl_args *args, const dnl_pair *pairs,
                                         int64_t count)
{
    if (count <= 0)
        return dnl_brgemm_strided(op, args, count, 0, 0);
    dnl_frame frame;
    frame.call.count = count;
    frame.call.pairs = pairs;
    return pairs ? dnl_call_brgemm(op, args, &frame) : DNL_MISSING_POINTER;
}

DNNL_LITE_API size_t dnl_brgemm_packed_bytes(const dnl_op *op)
{
    if (!op || !op->brgemm || !op->brgemm->packed || !op->brgemm->reads_factors)
        return 0;
    const dnl_packer *packer = &op->brgemm->contraction.b.packer;
    return (size_t)dnl_packed_bytes(packer, packer->lines);
}

DNNL_LITE_API dnl_status dnl_brgemm_pack(const dnl_op *op, const void *b, void *packed)
{
    if (op && (!op->brgemm || !op->brgemm->packed))
        return DNL_INVALID;
    if (op && !op->brgemm->reads_factors)
        return DNL_OK;
    if (!op || !b || !packed)
        return DNL_MISSING_POINTER;
    if (b == packed)
        return DNL_ALIASED;
    const dnl_packer *packer = &op->brgemm->contraction.b.packer;
    dnl_pack(packer, (const char *)b, (char *)packed, packer->lines, packer->k);
    return DNL_OK;
}

/* ---- Creating -------------------------------------------------------------------------------- */

static bool dnl_check_brgemm_factor(dnl_setup *s, int slot, const char *name)
{
    const dnl_tensor *tensor = &s->operands[slot].tensor;
    if (tensor->rank != 2)
        return DNL_REFUSE(s, "%s has rank %d, but must be a matrix", name, tensor->rank);
    if (tensor->data)
        return DNL_REFUSE(s, "%s cannot be a constant", name);
    /* Each call checks its own terms. */
    s->op->bindings[slot].origin = DNL_FROM_EITHER;
    s->op->bindings[slot].memory = NULL;
    return true;
}

static void dnl_plan_brgemm(const dnl_setup *s, dnl_contraction *c, dnl_problem *p, bool packed)
{
    dnl_plan *plan = &c->plan, tiles;
    p->b.constant = packed;
    p->epilogue_steps = 0;
    p->may_narrow = p->may_shift = false;
    dnl_price_method(s->backend, p, DNL_METHOD_BROADCAST, plan);
    if (packed && dnl_price_method(s->backend, p, DNL_METHOD_TILES, &tiles) &&
        tiles.cycles < plan->cycles)
        *plan = tiles;
    plan->b = packed ? DNL_PACK_ONCE : DNL_READ_IN_PLACE;
    if (p->a.view.type == DNL_F32 || p->k == 0)
        plan->a = DNL_READ_IN_PLACE;

    dnl_choose_blocks(s->backend->cpu, p, 1, plan);
    if (plan->a == DNL_READ_IN_PLACE) {
        plan->mc = plan->chunk = p->m;
        plan->nc = p->n;
        plan->kc = p->k;
    }
}

DNL_COLD static void dnl_build_brgemm(dnl_setup *s, dnl_brgemm_plan *b, dnl_problem *p,
                                      const dnl_output *out)
{
    dnl_contraction *c = &b->contraction;
    dnl_plan_brgemm(s, c, p, b->packed);
    dnl_program program;
    dnl_kernel_desc desc;
    dnl_describe_product(s, c, p, out, &program, &desc);
    if (c->a.staged) {
        dnl_add_driver(s, c, p, desc);
        desc.k = 0; /* the direct call is left with the case of no terms */
    } else {
        dnl_report_plan(&s->op->info, &c->plan, 1);
        desc.batch = DNL_BATCH_LIST;
        s->backend->build(s->backend, &desc, &b->list);
    }
    desc.batch = DNL_BATCH_STRIDED;
    s->backend->build(s->backend, &desc, &b->strided);
    b->rows = p->m;
    b->reads_factors = p->k > 0;
}

DNL_COLD static bool dnl_brgemm_recipe(dnl_setup *s, const void *descriptor)
{
    const dnl_brgemm_desc *desc = (const dnl_brgemm_desc *)descriptor;
    dnl_quantization none;
    DNL_CLEAR(none);
    dnl_forward forward = {&desc->src, &desc->weights, &desc->bias, desc->post, &none};
    dnl_brgemm_plan *b = (dnl_brgemm_plan *)dnl_keep(s, sizeof *b);
    if (!b)
        return false;
    dnl_contraction *c = &b->contraction;
    dnl_tensor dst;
    dnl_output out;
    if (!dnl_matmul_dst(s, &forward, &desc->dst, &dst) ||
        !dnl_add_forward(s, &forward, &dst, &c->route, &out) ||
        !dnl_check_brgemm_factor(s, c->route.a, "src") ||
        !dnl_check_brgemm_factor(s, c->route.b, "weights"))
        return false;

    dnl_space space;
    dnl_matmul_space(s, &c->route, &space);
    dnl_attach_operands(s, &space, 2);
    c->m = space.dim[0];
    c->n = space.dim[1];
    c->k = space.dim[2];
    c->has_terms = true;
    dnl_add_dim(&c->k_batch, 2, true); /* so that the driver plans for more than one */
    dnl_problem problem;
    dnl_fill_problem(s, c, &out, &problem);
    bool readable = problem.b.view.type == DNL_F32 && dnl_lines_are_adjacent(&problem.b.view);
    if (!desc->packed && !readable && dnl_elements(&desc->weights) > 0)
        return DNL_REFUSE(s, "weights must be f32 with adjacent columns, unless `packed` is set");

    s->op->brgemm = b;
    b->packed = desc->packed;
    if (dnl_elements(&dst) > 0)
        dnl_build_brgemm(s, b, &problem, &out);
    if (s->stage_scratch > 0 && !s->op->arena.failed) {
        b->packed_b.tensor = dnl_explicit(DNL_TENSOR(DNL_U8, dnl_brgemm_packed_bytes(s->op)));
        b->packed_b.extent = dnl_extent_of(&b->packed_b.tensor);
        s->op->admit = dnl_admit_terms;
    }
    return true;
}

DNNL_LITE_API dnl_op *dnl_brgemm(const dnl_brgemm_desc *desc, dnl_error *error)
{
    return dnl_create("brgemm", dnl_brgemm_recipe, desc, desc ? &desc->options : NULL, error);
}

#endif

/* ================================================================================================
 * src/ops/sgemm_plain.h
 * ============================================================================================= */

/* A small dnl_sgemm without an op. It takes about twice as long as generated code, but needs no
 * plan and no pages, which cost as much as hundreds of tiny products.
 *
 * A shape may be done here in one call and by its op in the next, and the bits must not change. So
 * a rule, far quicker than planning, picks one of two orders for its sums, and both keep to it:
 *
 *     DNL_METHOD_BROADCAST    fused multiplies, one after the other along k
 *     DNL_METHOD_DOT          the same in each lane of the generated code, then a tree of the lanes
 */
#ifndef DNL_OPS_SGEMM_PLAIN_H
#define DNL_OPS_SGEMM_PLAIN_H

/* Alpha is a live operand, so an op depends only on which of these it is. */
enum { DNL_ALPHA_ZERO, DNL_ALPHA_ONE, DNL_ALPHA_OTHER };

/* A call's arguments as given. Only valid ones are cached, so a hit needs no checks. */
typedef struct dnl_sgemm_key {
    int64_t m, n, k, lda, ldb, ldc;
    /* Whole words, since compilers join two narrow fields through memory, which stalls. */
    uint64_t beta;  /* its bits */
    uint64_t forms; /* from the low byte up: transa, transb and the kind of alpha */
} dnl_sgemm_key;

typedef struct dnl_sgemm_operands {
    float alpha;
    const float *a, *b;
    float *c;
} dnl_sgemm_operands;

/* One of the three matrices, with strides in elements. */
typedef struct dnl_sgemm_matrix {
    int64_t rows, cols, row, col;
} dnl_sgemm_matrix;

static inline bool dnl_sgemm_lay_out(dnl_sgemm_matrix *x, uint64_t letter, int64_t rows,
                                     int64_t cols, int64_t ld)
{
    char lower = (char)((letter & 0xff) | ('a' - 'A'));
    bool transposed = lower != 'n';
    dnl_sgemm_matrix matrix = {rows, cols, transposed ? 1 : ld, transposed ? ld : 1};
    *x = matrix;
    return (lower == 'n' || lower == 't' || lower == 'c') && rows >= 0 && cols >= 0 &&
           ld >= (transposed ? rows : cols);
}

/* Fills in A, B and C. Returns false if BLAS would refuse the arguments. */
static inline bool dnl_sgemm_matrices(const dnl_sgemm_key *key, dnl_sgemm_matrix x[3])
{
    return dnl_sgemm_lay_out(&x[0], key->forms, key->m, key->k, key->lda) &&
           dnl_sgemm_lay_out(&x[1], key->forms >> 8, key->k, key->n, key->ldb) &&
           dnl_sgemm_lay_out(&x[2], 'N', key->m, key->n, key->ldc);
}

/* ---- Which shapes ---------------------------------------------------------------------------- */

enum {
    DNL_PLAIN_MOST_K = 128,    /* a panel of B is then 8 KB of stack */
    DNL_PLAIN_MOST_SIDE = 256, /* either factor then fits in L2, so that no plan cuts k */
    DNL_PLAIN_MOST_LEADING = 1 << 24,
    DNL_PLAIN_MOST_WORK = 1 << 21 /* multiplies: with more, an op repays its first call */
};

/* The order of a valid shape's sums, or DNL_METHOD_MAP if it always has an op, in any order. */
static inline dnl_method dnl_sgemm_order(const dnl_sgemm_key *key, const dnl_sgemm_matrix x[3])
{
    int64_t m = key->m, n = key->n, k = key->k;
    if (!DNL_PORTABLE_AVX2 || key->forms >> 16 == DNL_ALPHA_ZERO || k > DNL_PLAIN_MOST_K ||
        dnl_max(m, n) > DNL_PLAIN_MOST_SIDE || m * n * k == 0 || m * n * k > DNL_PLAIN_MOST_WORK ||
        (key->lda | key->ldb | key->ldc) >= DNL_PLAIN_MOST_LEADING)
        return DNL_METHOD_MAP;
    /* k goes in the lanes if it is adjacent in the larger factor, and the other is thin. If it is
     * adjacent in both, that also saves a transposition. The planner seldom does better. */
    bool along_a = x[0].col == 1, along_b = x[1].row == 1;
    bool dots = (along_a & ((n == 1) | (8 * n < k))) | (along_b & ((m == 1) | (8 * m < k))) |
                (along_a & along_b & ((m * n <= 4 * k) | (5 * dnl_min(m, n) <= k)));
    if (dots && k > 1)
        return DNL_METHOD_DOT;
    /* A few long sums would wait for their own multiplies, so they need an op's several chains. */
    return m * n <= 64 && k > 48 ? DNL_METHOD_MAP : DNL_METHOD_BROADCAST;
}

/* ---- The op that keeps to an order ----------------------------------------------------------- */

typedef struct dnl_ordered_desc {
    dnl_matmul_desc matmul;
    dnl_method order;
} dnl_ordered_desc;

/* Stands before the real back end, prices the other methods out, and allows one chain of sums. */
typedef struct dnl_ordered_backend {
    dnl_backend base, *real;
    dnl_method order;
} dnl_ordered_backend;

static bool dnl_ordered_tile(const dnl_backend *base, const dnl_product *product, dnl_tile *tile)
{
    const dnl_ordered_backend *self = (const dnl_ordered_backend *)base;
    bool offered = self->real->tile(self->real, product, tile);
    tile->chains = 1;
    tile->cycles += product->method == self->order ? 0 : 1e30;
    return offered;
}

static void dnl_ordered_build(dnl_backend *base, const dnl_kernel_desc *desc, dnl_kernel *kernel)
{
    dnl_backend *real = ((dnl_ordered_backend *)base)->real;
    real->build(real, desc, kernel);
}

DNL_COLD static bool dnl_ordered_recipe(dnl_setup *s, const void *descriptor)
{
    const dnl_ordered_desc *desc = (const dnl_ordered_desc *)descriptor;
    dnl_ordered_backend ordered = {*s->backend, s->backend, desc->order};
    ordered.base.tile = dnl_ordered_tile;
    ordered.base.build = dnl_ordered_build;
    if (desc->order != DNL_METHOD_MAP)
        s->backend = &ordered.base;
    bool valid = dnl_matmul_recipe(s, &desc->matmul);
    s->backend = ordered.real;
    return valid;
}

/* ---- The product ----------------------------------------------------------------------------- */

/* About how many more cycles it takes than an op, with each sum spread over so many lanes. */
static inline int32_t dnl_sgemm_loss(const dnl_sgemm_key *key, int lanes)
{
    enum { A_CALL = 150, A_LANE = 40, MULTIPLIES_A_CYCLE = 24 };
    int32_t sums = (int32_t)(key->m * key->n);
    return A_CALL + (lanes - 1) * (A_LANE + sums) + sums * (int32_t)key->k / MULTIPLIES_A_CYCLE;
}

/* Whether the pointers are there, and C lies clear of the others. If not, an op looks closer. */
static inline bool dnl_sgemm_lies_apart(const dnl_sgemm_matrix x[3], const dnl_sgemm_operands *o)
{
    uintptr_t start[] = {(uintptr_t)o->a, (uintptr_t)o->b, (uintptr_t)o->c}, end[3];
    DNL_UNROLL
    for (int i = 0; i < 3; i++)
        end[i] =
            start[i] + 4 * (uintptr_t)((x[i].rows - 1) * x[i].row + (x[i].cols - 1) * x[i].col + 1);
    return o->a && o->b && o->c && (end[0] <= start[2] || end[2] <= start[0]) &&
           (end[1] <= start[2] || end[2] <= start[1]);
}

#if DNL_PORTABLE_AVX2
enum {
    DNL_PLAIN_COLS = 16,
    DNL_PLAIN_SUMS = (int)DNL_PORTABLE_MR * DNL_PLAIN_COLS,
    DNL_PLAIN_MOST_LANES = 16
};

DNL_FOR_AVX2 static inline void dnl_sgemm_add(float *to, const float *more, int size, int step)
{
    DNL_ROLLED
    for (int at = 0; at < size; at += step)
        *(dnl_loose_f32x8 *)(to + at) += *(const dnl_loose_f32x8 *)(more + at);
}

/* Sums a tile into sums[0] as x86/dot.h does on so many lanes: each lane's share of k by itself,
 * and then pairs of lanes that are 2, 1, 4 and 8 apart. */
DNL_FOR_AVX2 static void dnl_sgemm_sum_lanes(dnl_outer_tile tile, int lanes,
                                             float (*sums)[DNL_PLAIN_SUMS])
{
    static const int distances[] = {2, 1, 4, 8};
    const int k = (int)tile.k, used = (int)dnl_min(lanes, k), size = tile.rows * DNL_PLAIN_COLS;
    const int step = tile.vectors == 1 ? (int)DNL_PLAIN_COLS : 8;
    const int64_t a_k = tile.a_k, b_k = tile.b_k;
    tile.a_k *= lanes;
    tile.b_k *= lanes;
    for (int lane = 0; lane < used; lane++, tile.a += a_k, tile.b += b_k) {
        tile.k = (k - lane + lanes - 1) >> (lanes == 8 ? 3 : 4);
        tile.to.start = (char *)sums[lane];
        dnl_run_outer_tile(&tile, true);
    }
    DNL_ROLLED
    for (int level = 0, merged = 0; level < DNL_COUNT(distances); level++) {
        merged |= distances[level];
        for (int lane = 0; lane + distances[level] < used; lane = ((lane | merged) + 1) & ~merged)
            dnl_sgemm_add(sums[lane], sums[lane + distances[level]], size, step);
    }
    static const float zeros[DNL_PLAIN_SUMS] = {0};
    if (k & (lanes - 1)) /* the idle lanes of the last step matter only to the sign of a zero */
        dnl_sgemm_add(sums[0], zeros, size, step);
}

/* c = alpha * sums + beta * c, rounded as the op's post-ops round it. */
DNL_FOR_AVX2 static void dnl_sgemm_finish(dnl_grid c, const float *sums, int rows, int64_t cols,
                                          float alpha, float beta)
{
    dnl_vector betas, sum, old;
    dnl_vector_splat(&betas, dnl_float_bits(beta), true);
    for (int row = 0; row < rows; row++, sums += DNL_PLAIN_COLS) {
        float *to = (float *)(void *)(c.start + row * c.row);
        int64_t col = 0;
        DNL_ROLLED
        for (; col + 8 <= cols; col += 8) {
            dnl_vector_load(&sum, (const char *)(sums + col), true);
            if (alpha != 1)
                sum.ymm *= alpha;
            if (beta != 0) {
                dnl_vector_load(&old, (const char *)(to + col), true);
                dnl_vector_multiply_add(&sum, &old, &betas, true);
            }
            dnl_vector_store((char *)(to + col), &sum, true);
        }
        DNL_ROLLED
        for (; col < cols; col++) {
            float value = alpha != 1 ? sums[col] * alpha : sums[col];
            if (beta != 0)
                __asm__("vfmadd231ss {%2, %1, %0|%0, %1, %2}"
                        : "+x"(value)
                        : "x"(to[col]), "x"(beta));
            to[col] = value;
        }
    }
}

/* Goes down one or two vectors of columns at a time. The last overlap those before them. `lanes` is
 * 1 for sums in the order of k. */
static void dnl_sgemm_plainly(const dnl_sgemm_matrix x[3], const dnl_sgemm_operands *o, float beta,
                              int lanes)
{
    const int64_t m = x[2].rows, n = x[2].cols, line = 4 * DNL_PLAIN_COLS;
    const bool stages = n < 8 || x[1].col != 1,
               finishes = n < 8 || lanes > 1 || o->alpha != 1 || beta != 0;
    float panel[(int)DNL_PLAIN_MOST_K * DNL_PLAIN_COLS], sums[DNL_PLAIN_MOST_LANES][DNL_PLAIN_SUMS];
    const dnl_grid held = {(char *)sums, line, 4}, zero = {NULL, 0, 4};
    dnl_outer_tile tile = {NULL, NULL, 4 * x[0].row, 4 * x[0].col, 4 * x[1].row, NULL, x[0].cols,
                           0,    0,    false,        zero,         held};

    for (int64_t col = 0, width; col < n; col += width) {
        tile.vectors = n >= DNL_PLAIN_COLS && n - col > 8 ? 2 : 1;
        width = dnl_min(n, 8 * tile.vectors);
        int64_t first = dnl_min(col, n - width), done = finishes ? col - first : 0;
        tile.b = (const char *)(o->b + first * x[1].col);
        if (stages) {
            dnl_grid b = {(char *)(uintptr_t)tile.b, 4 * x[1].row, 4 * x[1].col};
            dnl_grid staged = {(char *)panel, 32 * tile.vectors, 4};
            dnl_move copy = {staged, b, 4, 4, false, tile.k, width};
            if (n < 8)
                memset(panel, 0, (size_t)(tile.k * staged.row));
            dnl_run_move(&copy, true);
            tile.b = staged.start;
            tile.b_k = staged.row;
        }
        for (int64_t row = 0; row < m; row += tile.rows) {
            dnl_grid c = {(char *)(o->c + row * x[2].row + first + done), 4 * x[2].row, 4};
            tile.a = (const char *)(o->a + row * x[0].row);
            tile.rows = (int)dnl_min(DNL_PORTABLE_MR, m - row);
            tile.to = finishes ? held : c;
            if (lanes > 1)
                dnl_sgemm_sum_lanes(tile, lanes, sums);
            else
                dnl_run_outer_tile(&tile, true);
            if (finishes)
                dnl_sgemm_finish(c, sums[0] + done, tile.rows, width - done, o->alpha, beta);
        }
    }
}
#else
static void dnl_sgemm_plainly(const dnl_sgemm_matrix x[3], const dnl_sgemm_operands *o, float beta,
                              int lanes)
{
    (void)x, (void)o, (void)beta, (void)lanes;
}
#endif

#endif

/* ================================================================================================
 * src/ops/sgemm.h
 * ============================================================================================= */

/* dnl_sgemm: a matmul for each shape, kept in a bounded cache.
 *
 * A call has an entry to itself while it runs, so nobody waits: a thread that finds the entry for
 * its shape in use makes another. A table of hints, indexed by shape and thread, leads each thread
 * straight back to the entry that it used last. Scratch is lent to a call rather than kept by its
 * op, so an entry costs only a few pages, and shapes that take turns find it in cache.
 *
 * A small shape starts without an op. What that loses is added to its thread's debt, and whichever
 * call takes the debt past the price of an op gets one. So the shapes that cost most get theirs
 * first, and those that never come back waste only a share of the time. */
#ifndef DNL_OPS_SGEMM_H
#define DNL_OPS_SGEMM_H

enum {
    /* A miss costs as much as a product of 100 x 100 matrices, so there is room for a size that
     * varies from call to call, or for many threads. */
    DNL_SGEMM_ENTRIES = 1024,
    DNL_SGEMM_WINDOW = 64,  /* the entries where one shape may be, which bounds a search */
    DNL_SGEMM_HINTS = 8192, /* many more than entries, so that few collide */
    DNL_SGEMM_BUFFERS = 64
};

/* The cycles that an op costs, three times over, which limits that share. */
enum { DNL_SGEMM_PRICE = 250000 };

typedef struct dnl_sgemm_entry {
    dnl_atomic taken;
    dnl_atomic hash; /* of the key, or 0 if there is no op */
    dnl_atomic used; /* the cache's count of misses at the latest call */
    /* The rest belongs to whoever has taken the entry. */
    float alpha;
    dnl_sgemm_key key;
    dnl_op *op;
    dnl_args args; /* kept, since clearing them takes as long as a tiny product */
} dnl_sgemm_entry;

/* Scratch, which grows to the most that a call has needed. */
typedef struct dnl_sgemm_buffer {
    dnl_atomic taken;
    dnl_atomic debt; /* of the threads that start their search here */
    size_t bytes;
    char *memory;
    dnl_arena arena;
    char gap[DNL_CACHE_LINE]; /* from the next thread's */
} dnl_sgemm_buffer;

/* Time goes by misses, so that a hit writes nothing that other threads read. */
static struct {
    dnl_atomic misses;
    dnl_atomic lanes; /* in the generated code of the latest op, or 0 if it has none */
    dnl_atomic hints[DNL_SGEMM_HINTS];
    dnl_atomic tallies[DNL_SGEMM_HINTS]; /* of the entries, by hash: a 0 saves a search */
    dnl_sgemm_entry entries[DNL_SGEMM_ENTRIES];
    dnl_sgemm_buffer buffers[DNL_SGEMM_BUFFERS];
} dnl_sgemm_cache;

/* ---- From arguments to an op ----------------------------------------------------------------- */

DNL_COLD static dnl_op *dnl_sgemm_create(const dnl_sgemm_key *key, const dnl_sgemm_matrix x[3],
                                         dnl_error *error)
{
    uint32_t alpha = (uint32_t)(key->forms >> 16);
    float beta = dnl_as_float((uint32_t)key->beta);
    dnl_ordered_desc ordered;
    dnl_matmul_desc *desc = &ordered.matmul;
    dnl_tensor *tensors[] = {&desc->src, &desc->weights, &desc->dst};

    DNL_CLEAR(ordered);
    ordered.order = dnl_sgemm_order(key, x);
    desc->options.caller_scratch = true;
    for (int i = 0; i < 3; i++)
        *tensors[i] = DNL_STRIDED(DNL_TENSOR(DNL_F32, x[i].rows, x[i].cols), x[i].row, x[i].col);
    if (alpha == DNL_ALPHA_ZERO || key->k == 0) /* then no NaN may come from A, B or alpha */
        desc->src.shape[1] = desc->weights.shape[0] = 0;
    else if (alpha == DNL_ALPHA_OTHER)
        desc->post[0] = dnl_binary(DNL_MUL, DNL_TENSOR(DNL_F32, 1));
    if (beta != 0)
        desc->post[1] = dnl_sum(beta);
    return dnl_create("matmul", dnl_ordered_recipe, &ordered, &desc->options, error);
}

/* Whether the call leaves C as it is. */
static bool dnl_sgemm_does_nothing(const dnl_sgemm_key *key)
{
    bool no_product = key->forms >> 16 == DNL_ALPHA_ZERO || key->k == 0;
    return key->m == 0 || key->n == 0 || (no_product && key->beta == dnl_float_bits(1));
}

/* ---- Scratch --------------------------------------------------------------------------------- */

/* A thread is known by its stack, and mistaking one for another costs only a search. */
static inline uint32_t dnl_sgemm_thread(void)
{
    char on_stack = 0;
    return (uint32_t)((uintptr_t)&on_stack >> 16);
}

/* An index below `count`. Multiplying by the golden ratio stirs every bit into the top ones. */
static inline int dnl_sgemm_spread(uint32_t x, int count)
{
    return (int)((uint64_t)(x * 0x9e3779b9u) * (uint64_t)count >> 32);
}

/* With 0 bytes it only frees. */
static void dnl_sgemm_resize(dnl_sgemm_buffer *buffer, size_t bytes)
{
    dnl_arena_free(buffer->arena);
    DNL_CLEAR(buffer->arena);
    buffer->memory = bytes ? dnl_take_buffer(&buffer->arena, (int64_t)bytes) : NULL;
    buffer->bytes = buffer->memory ? bytes : 0;
}

static dnl_status dnl_sgemm_run_in(dnl_sgemm_entry *entry, dnl_sgemm_buffer *buffer)
{
    if (buffer->bytes < entry->args.scratch_bytes)
        dnl_sgemm_resize(buffer, entry->args.scratch_bytes);
    entry->args.scratch = buffer->memory;
    return buffer->memory ? dnl_run(entry->op, &entry->args) : DNL_NO_MEMORY;
}

/* Each thread starts its search at a buffer of its own. */
static dnl_status dnl_sgemm_run_with_scratch(dnl_sgemm_entry *entry)
{
    int first = dnl_sgemm_spread(dnl_sgemm_thread(), DNL_SGEMM_BUFFERS);
    for (int i = first; i < first + DNL_SGEMM_BUFFERS; i++) {
        dnl_sgemm_buffer *buffer = &dnl_sgemm_cache.buffers[i % DNL_SGEMM_BUFFERS];
        if (dnl_try_hold(&buffer->taken)) {
            dnl_status status = dnl_sgemm_run_in(entry, buffer);
            dnl_let_go(&buffer->taken);
            return status;
        }
    }
    dnl_sgemm_buffer spare;
    DNL_CLEAR(spare);
    dnl_status status = dnl_sgemm_run_in(entry, &spare);
    dnl_sgemm_resize(&spare, 0);
    return status;
}

/* ---- Entries --------------------------------------------------------------------------------- */

/* Never 0. Every call pays for it, so it is only a sum, with weights that keep most keys apart. */
static inline int32_t dnl_sgemm_hash(const dnl_sgemm_key *key)
{
    uint32_t shape = (uint32_t)key->m + 1021 * (uint32_t)key->n + 1048573 * (uint32_t)key->k;
    uint32_t lds = (uint32_t)key->lda + 2 * (uint32_t)key->ldb + 4 * (uint32_t)key->ldc;
    uint32_t rest = 32749 * (lds + 61 * (uint32_t)key->forms) + (uint32_t)key->beta;
    return (int32_t)((shape + rest) * 2 + 1);
}

/* The entry at place `i` of a hash's window. */
static inline dnl_sgemm_entry *dnl_sgemm_place(int32_t hash, int i)
{
    int first = dnl_sgemm_spread((uint32_t)hash, DNL_SGEMM_ENTRIES);
    return &dnl_sgemm_cache.entries[(first + i) % DNL_SGEMM_ENTRIES];
}

static inline dnl_atomic *dnl_sgemm_tally(int32_t hash)
{
    return &dnl_sgemm_cache.tallies[dnl_sgemm_spread((uint32_t)hash, DNL_SGEMM_HINTS)];
}

/* Takes the entry if it is free and holds the op for `key`. */
static inline bool dnl_sgemm_take_match(dnl_sgemm_entry *entry, const dnl_sgemm_key *key)
{
    if (!dnl_try_hold(&entry->taken))
        return false;
    const dnl_sgemm_key *held = &entry->key;
    if (entry->op && held->m == key->m && held->n == key->n && held->k == key->k &&
        held->lda == key->lda && held->ldb == key->ldb && held->ldc == key->ldc &&
        held->beta == key->beta && held->forms == key->forms)
        return true;
    dnl_let_go(&entry->taken);
    return false;
}

/* Takes an empty entry of the window, or else the free one that has gone unused the longest. Null
 * if none is free. */
static dnl_sgemm_entry *dnl_sgemm_take_oldest(int32_t hash)
{
    dnl_atomic_add(&dnl_sgemm_cache.misses, 1);
    for (;;) {
        dnl_sgemm_entry *oldest = NULL;
        uint32_t greatest_age = 0;
        for (int i = 0; i < DNL_SGEMM_WINDOW; i++) {
            dnl_sgemm_entry *entry = dnl_sgemm_place(hash, i);
            uint32_t used = (uint32_t)dnl_atomic_load(&entry->used);
            uint32_t now = (uint32_t)dnl_atomic_load(&dnl_sgemm_cache.misses);
            uint32_t age = dnl_atomic_load(&entry->hash) ? now - used : UINT32_MAX;
            if (!dnl_atomic_load(&entry->taken) && (!oldest || age > greatest_age)) {
                oldest = entry;
                greatest_age = age;
            }
        }
        if (!oldest || dnl_try_hold(&oldest->taken))
            return oldest;
    }
}

/* Puts `op`, which may be null, in place of the one that a taken entry holds. */
DNL_COLD static void dnl_sgemm_replace(dnl_sgemm_entry *entry, dnl_op *op, const dnl_sgemm_key *key)
{
    dnl_destroy(entry->op);
    entry->op = op;
    entry->args.post[0] = &entry->alpha;
    entry->args.scratch_bytes = dnl_inspect(op).scratch_bytes;
    if (op)
        entry->key = *key;
    int32_t hash = op ? dnl_sgemm_hash(key) : 0, old = dnl_atomic_exchange(&entry->hash, hash);
    dnl_atomic_add(dnl_sgemm_tally(hash), hash != 0);
    dnl_atomic_add(dnl_sgemm_tally(old), -(old != 0));
}

/* Runs a taken entry, and gives it back. */
static inline dnl_status dnl_sgemm_run(dnl_sgemm_entry *entry, const dnl_sgemm_operands *operands)
{
    entry->alpha = operands->alpha;
    entry->args.src = operands->a;
    entry->args.weights = operands->b;
    entry->args.dst = operands->c;
    dnl_status status = entry->args.scratch_bytes ? dnl_sgemm_run_with_scratch(entry)
                                                  : dnl_run(entry->op, &entry->args);
    dnl_atomic_store(&entry->used, dnl_atomic_load(&dnl_sgemm_cache.misses));
    dnl_let_go(&entry->taken);
    return status;
}

/* ---- Calls ----------------------------------------------------------------------------------- */

static inline dnl_atomic *dnl_sgemm_hint(const dnl_sgemm_key *key)
{
    uint32_t both = dnl_sgemm_thread() + (uint32_t)dnl_sgemm_hash(key);
    return &dnl_sgemm_cache.hints[dnl_sgemm_spread(both, DNL_SGEMM_HINTS)];
}

static dnl_status dnl_sgemm_run_and_hint(dnl_sgemm_entry *entry, const dnl_sgemm_operands *operands,
                                         dnl_atomic *hint)
{
    dnl_atomic_store(hint, (int32_t)(entry - dnl_sgemm_cache.entries));
    return dnl_sgemm_run(entry, operands);
}

/* Returns false, and clears the debt, if it is time for an op. */
static inline bool dnl_sgemm_borrow(int32_t cycles)
{
    int buffer = dnl_sgemm_spread(dnl_sgemm_thread(), DNL_SGEMM_BUFFERS);
    dnl_atomic *debt = &dnl_sgemm_cache.buffers[buffer].debt;
    int32_t total = dnl_atomic_load(debt) + cycles;
    dnl_atomic_store(debt, total < DNL_SGEMM_PRICE ? total : 0);
    return total < DNL_SGEMM_PRICE;
}

DNL_COLD static dnl_status dnl_sgemm_miss(const dnl_sgemm_key *key, const dnl_sgemm_matrix x[3],
                                          const dnl_sgemm_operands *operands, dnl_atomic *hint)
{
    if (dnl_sgemm_does_nothing(key))
        return DNL_OK;
    dnl_error error;
    dnl_op *op = dnl_sgemm_create(key, x, &error);
    if (!op)
        return error.status;
    dnl_isa isa = op->info.isa;
    dnl_atomic_store(&dnl_sgemm_cache.lanes, isa == DNL_ISA_PORTABLE ? 0
                                             : isa == DNL_ISA_AVX2   ? 8
                                                                     : 16);

    dnl_sgemm_entry *entry = dnl_sgemm_take_oldest(dnl_sgemm_hash(key));
    if (entry) {
        dnl_sgemm_replace(entry, op, key);
        return dnl_sgemm_run_and_hint(entry, operands, hint);
    }

    /* More threads are inside dnl_sgemm than the window has entries. */
    dnl_sgemm_entry spare;
    DNL_CLEAR(spare);
    dnl_sgemm_replace(&spare, op, key);
    dnl_status status = dnl_sgemm_run(&spare, operands);
    dnl_sgemm_replace(&spare, NULL, NULL);
    return status;
}

/* For when the hint was wrong. Passing by value lets the caller keep its copies in registers. */
static dnl_status dnl_sgemm_search(dnl_sgemm_key key, dnl_sgemm_operands operands, dnl_atomic *hint)
{
    int32_t hash = dnl_sgemm_hash(&key);
    int window = dnl_atomic_load(dnl_sgemm_tally(hash)) ? (int)DNL_SGEMM_WINDOW : 0;
    for (int i = 0; i < window; i++) {
        dnl_sgemm_entry *entry = dnl_sgemm_place(hash, i);
        if (dnl_atomic_load(&entry->hash) == hash && dnl_sgemm_take_match(entry, &key))
            return dnl_sgemm_run_and_hint(entry, &operands, hint);
    }

    dnl_sgemm_matrix x[3];
    if (!dnl_sgemm_matrices(&key, x))
        return DNL_INVALID;
    dnl_method order = dnl_sgemm_order(&key, x);
    int op_lanes = dnl_atomic_load(&dnl_sgemm_cache.lanes),
        lanes = order == DNL_METHOD_DOT ? op_lanes : 1;
    if (order == DNL_METHOD_MAP || !op_lanes || !dnl_sgemm_lies_apart(x, &operands) ||
        !dnl_sgemm_borrow(dnl_sgemm_loss(&key, lanes)))
        return dnl_sgemm_miss(&key, x, &operands, hint);
    dnl_sgemm_plainly(x, &operands, dnl_as_float((uint32_t)key.beta), lanes);
    return DNL_OK;
}

DNNL_LITE_API int dnl_sgemm(char transa, char transb, int64_t m, int64_t n, int64_t k, float alpha,
                            const float *a, int64_t lda, const float *b, int64_t ldb, float beta,
                            float *c, int64_t ldc)
{
    uint32_t kind = alpha == 1 ? DNL_ALPHA_ONE : alpha == 0 ? DNL_ALPHA_ZERO : DNL_ALPHA_OTHER;
    uint32_t forms = (uint32_t)(uint8_t)transa | (uint32_t)(uint8_t)transb << 8 | kind << 16;
    dnl_sgemm_key key = {m, n, k, lda, ldb, ldc, dnl_float_bits(beta), forms};
    dnl_sgemm_operands operands = {alpha, a, b, c};

    dnl_atomic *hint = dnl_sgemm_hint(&key);
    dnl_sgemm_entry *entry = &dnl_sgemm_cache.entries[dnl_atomic_load(hint)];
    if (dnl_atomic_load(&entry->hash) == dnl_sgemm_hash(&key) && dnl_sgemm_take_match(entry, &key))
        return dnl_sgemm_run(entry, &operands);
    return dnl_sgemm_search(key, operands, hint);
}

/* Whatever another thread is using is left to it. */
DNNL_LITE_API void dnl_sgemm_release(void)
{
    for (int i = 0; i < DNL_SGEMM_ENTRIES; i++) {
        dnl_sgemm_entry *entry = &dnl_sgemm_cache.entries[i];
        if (dnl_atomic_load(&entry->hash) && dnl_try_hold(&entry->taken)) {
            dnl_sgemm_replace(entry, NULL, NULL);
            dnl_let_go(&entry->taken);
        }
    }
    for (int i = 0; i < DNL_SGEMM_BUFFERS; i++) {
        dnl_sgemm_buffer *buffer = &dnl_sgemm_cache.buffers[i];
        if (dnl_try_hold(&buffer->taken)) {
            dnl_sgemm_resize(buffer, 0);
            dnl_let_go(&buffer->taken);
        }
    }
}

#endif

#endif /* DNNL_LITE_IMPLEMENTATION */

/*
MIT License

Copyright (c) 2027 The dnnl_lite authors

Permission is hereby granted, free of charge, to any person obtaining a copy
of this software and associated documentation files (the "Software"), to deal
in the Software without restriction, including without limitation the rights
to use, copy, modify, merge, publish, distribute, sublicense, and/or sell
copies of the Software, and to permit persons to whom the Software is
furnished to do so, subject to the following conditions:

The above copyright notice and this permission notice shall be included in all
copies or substantial portions of the Software.

THE SOFTWARE IS PROVIDED "AS IS", WITHOUT WARRANTY OF ANY KIND, EXPRESS OR
IMPLIED, INCLUDING BUT NOT LIMITED TO THE WARRANTIES OF MERCHANTABILITY,
FITNESS FOR A PARTICULAR PURPOSE AND NONINFRINGEMENT. IN NO EVENT SHALL THE
AUTHORS OR COPYRIGHT HOLDERS BE LIABLE FOR ANY CLAIM, DAMAGES OR OTHER
LIABILITY, WHETHER IN AN ACTION OF CONTRACT, TORT OR OTHERWISE, ARISING FROM,
OUT OF OR IN CONNECTION WITH THE SOFTWARE OR THE USE OR OTHER DEALINGS IN THE
SOFTWARE.
*/
