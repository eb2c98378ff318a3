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
 * hold it at most about 1e-4 of that window's magnitude. */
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
