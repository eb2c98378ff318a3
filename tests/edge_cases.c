/* Kinds of fault that users of other kernel libraries have reported, each as a small input and its
 * known result. */
#define _GNU_SOURCE
#include "support/generate.h"

/* ---- Small products with known results ------------------------------------------------------- */

typedef struct matrix {
    dnl_tensor tensor;
    buffer memory;
} matrix;

static void set(const matrix *x, int64_t row, int64_t col, double value)
{
    const int64_t *strides = x->tensor.strides;
    ref_store(x->tensor.type, x->memory.first, row * strides[0] + col * strides[1], value);
}

static matrix matrix_full(dnl_tensor tensor, double value, int placement)
{
    matrix x = {.tensor = tensor_resolved(tensor)};
    x.memory = buffer_for(&x.tensor, placement);
    for (cursor at = cursor_over(&tensor); at.inside; cursor_step(&at))
        set(&x, at.index[0], at.index[1], value);
    return x;
}

static matrix full(dnl_type type, int rows, int cols, double value)
{
    return matrix_full(DNL_TENSOR(type, rows, cols), value, AT_END);
}

static void expect_row(const matrix *x, int64_t row, double want)
{
    const dnl_tensor *t = &x->tensor;
    for (int64_t col = 0; col < t->shape[1]; col++) {
        double got = ref_load(t->type, x->memory.first, row * t->strides[0] + col * t->strides[1]);
        if (!CHECK_THAT(isnan(want) ? isnan(got) : got == want,
                        "[%d][%d] of %dx%d is %.10g, not %.10g", (int)row, (int)col,
                        (int)t->shape[0], (int)t->shape[1], got, want))
            return;
    }
}

static void expect_all(const matrix *x, double want)
{
    for (int64_t row = 0; row < x->tensor.shape[0]; row++)
        expect_row(x, row, want);
}

/* The three matrices, and anything else in the descriptor. */
typedef struct product {
    matrix a, b, c;
    dnl_matmul_desc desc;
} product;

static void multiply(product *p, dnl_isa isa)
{
    dnl_error error;
    p->desc.src = p->a.tensor;
    p->desc.weights = p->b.tensor;
    p->desc.dst = p->c.tensor;
    p->desc.options.max_isa = isa;
    dnl_args args = {
        .src = p->a.memory.first, .weights = p->b.memory.first, .dst = p->c.memory.first};
    dnl_op *op = dnl_matmul(&p->desc, &error);
    if (CHECK_THAT(op, "%s", error.message))
        CHECK(dnl_run(op, &args) == DNL_OK);
    dnl_destroy(op);
}

static void product_free(product *p)
{
    buffer_free(&p->a.memory);
    buffer_free(&p->b.memory);
    buffer_free(&p->c.memory);
}

static void expect_product(product p, dnl_isa isa, double want)
{
    multiply(&p, isa);
    expect_all(&p.c, want);
    product_free(&p);
}

static product ones(dnl_type type, int m, int n, int k)
{
    return (product){
        .a = full(type, m, k, 1), .b = full(type, k, n, 1), .c = full(DNL_F32, m, n, NAN)};
}

static void beta_zero_ignores_nan(dnl_isa isa)
{
    product p = ones(DNL_F32, 7, 17, 3);
    p.desc.post[0] = dnl_sum(0);
    expect_product(p, isa, 3);
}

static void empty_reduction(dnl_isa isa)
{
    static const float bias = -5;
    product p = ones(DNL_F32, 7, 17, 0);
    p.desc.bias = DNL_CONSTANT(&bias, DNL_F32, 1);
    p.desc.post[0] = dnl_activation(DNL_SQUARE);
    expect_product(p, isa, 25);

    product q = {
        .a = full(DNL_F32, 7, 0, 1), .b = full(DNL_F32, 0, 17, 1), .c = full(DNL_F32, 7, 17, 3)};
    q.desc.post[0] = dnl_sum(2);
    expect_product(q, isa, 6);
}

/* An empty matrix points at a guard page, so any write faults. */
static void empty_output(dnl_isa isa)
{
    expect_product(ones(DNL_F32, 0, 17, 3), isa, 0);
    expect_product(ones(DNL_F32, 7, 0, 3), isa, 0);
}

/* A k tail that is padded with the next row's NaN, even times zero, would spoil row 0. */
static void next_row_stays_out(dnl_isa isa)
{
    static const int depths[] = {31, 33, 63, 65};
    for (int type = 0; type < COUNT(float_types); type++) {
        for (int i = 0; i < COUNT(depths); i++) {
            product p = ones(float_types[type], 32, 64, depths[i]);
            for (cursor at = cursor_over(&p.a.tensor); at.inside; cursor_step(&at))
                set(&p.a, at.index[0], at.index[1], at.index[0] ? NAN : 1);
            multiply(&p, isa);
            for (int row = 0; row < 32; row++)
                expect_row(&p.c, row, row ? (double)NAN : depths[i]);
            product_free(&p);
        }
    }
}

static void long_bf16_sums(dnl_isa isa)
{
    expect_product(ones(DNL_BF16, 3, 20, 1024), isa, 1024);
    expect_product(ones(DNL_BF16, 3, 20, 8192), isa, 8192);
    product p = {.a = full(DNL_BF16, 33, 8192, 1),
                 .b = full(DNL_BF16, 8192, 33, 1),
                 .c = full(DNL_BF16, 33, 33, NAN)};
    expect_product(p, isa, 8192);
}

static dnl_tensor laid_out(int rows, int cols, bool transposed, int64_t leading)
{
    dnl_tensor tensor = DNL_TENSOR(DNL_F32, rows, cols);
    return transposed ? DNL_STRIDED(tensor, 1, leading ? leading : rows)
                      : DNL_STRIDED(tensor, leading ? leading : cols, 1);
}

static void against_guard_pages(dnl_isa isa)
{
    for (int variant = 0; variant < 8; variant++) {
        int placement = variant & 4 ? AT_START : AT_END;
        product p = {.a = matrix_full(laid_out(1, 9, variant & 1, 0), 1, placement),
                     .b = matrix_full(laid_out(9, 16, variant & 2, 0), 1, placement),
                     .c = matrix_full(laid_out(1, 16, false, 0), NAN, placement)};
        expect_product(p, isa, 9);
    }
}

static void wide_leading_dimensions(dnl_isa isa)
{
    for (int variant = 0; variant < 8; variant++) {
        problem p = {.kind = MATMUL, .options.max_isa = isa};
        p.tensor[SRC] = laid_out(7, 5, variant & 1, 11);
        p.tensor[WEIGHTS] = laid_out(5, 17, variant & 2, 19);
        p.tensor[DST] = laid_out(7, 17, variant & 4, 35);
        check_problem(&p);
    }
}

/* diff_dst is packed in panels of several outputs, which must fit each worker's block. */
static void gradient_of_a_dynamic_batch(dnl_isa isa)
{
    for (int outputs = 150; outputs < 700; outputs += 43) {
        problem p = {.kind = INNER_PRODUCT, .pass = DNL_BACKWARD_WEIGHTS, .dynamic = true};
        p.options = (dnl_options){.executor = backwards_executor(2), .max_isa = isa};
        p.tensor[SRC] = DNL_TENSOR(DNL_F32, 70, 63);
        p.tensor[WEIGHTS] = DNL_TENSOR(DNL_F32, outputs, 63);
        p.tensor[DST] = DNL_TENSOR(outputs % 2 ? DNL_F32 : DNL_BF16, 70, outputs);
        check_problem(&p);
    }
}

/* dnl_sum_as names a type of the weights' size. A narrower bias is read as what it is. */
static void sum_type_of_another_size(dnl_isa isa)
{
    matrix src = full(DNL_F32, 1, 1, 2), diff_dst = full(DNL_F32, 1, 3, 5);
    matrix diff_weights = full(DNL_F32, 3, 1, 1), diff_bias = full(DNL_BF16, 1, 3, 1);
    dnl_inner_product_desc desc = {.pass = DNL_BACKWARD_WEIGHTS,
                                   .src = src.tensor,
                                   .weights = diff_weights.tensor,
                                   .bias = diff_bias.tensor,
                                   .post = {dnl_sum_as(1, DNL_F32)},
                                   .options.max_isa = isa};
    dnl_args args = {.src = src.memory.first,
                     .diff_dst = diff_dst.memory.first,
                     .diff_weights = diff_weights.memory.first,
                     .diff_bias = diff_bias.memory.first};
    dnl_op *op = dnl_inner_product(&desc, NULL);
    CHECK(dnl_run(op, &args) == DNL_OK);
    for (int i = 0; i < 3; i++) {
        CHECK(ref_load(DNL_F32, args.diff_weights, i) == 11);
        CHECK(ref_load(DNL_BF16, args.diff_bias, i) == 6);
    }
    dnl_destroy(op);
    matrix *all[] = {&src, &diff_dst, &diff_weights, &diff_bias};
    for (int i = 0; i < COUNT(all); i++)
        buffer_free(&all[i]->memory);
}

/* A single weight's gradient would overwrite the operand before the bias's had read it. */
static void operand_that_the_bias_needs(void)
{
    float src = 2, diff_dst = 5, operand = 3, diff_bias = 0;
    dnl_tensor one = DNL_TENSOR(DNL_F32, 1, 1);
    dnl_inner_product_desc desc = {.pass = DNL_BACKWARD_WEIGHTS,
                                   .src = one,
                                   .weights = one,
                                   .bias = one,
                                   .post = {dnl_binary(DNL_MUL, one)}};
    dnl_args args = {.src = &src,
                     .diff_dst = &diff_dst,
                     .diff_weights = &operand,
                     .diff_bias = &diff_bias,
                     .post = {&operand}};
    dnl_op *op = dnl_inner_product(&desc, NULL);
    CHECK_THAT(dnl_run(op, &args) == DNL_ALIASED, "it ran, and diff_bias is %g", diff_bias);
    dnl_destroy(op);
}

/* Nothing limits the stride of an empty dimension. A sanitizer sees any product of it overflow. */
static void any_stride_without_elements(void)
{
    dnl_inner_product_desc desc = {.src = DNL_TENSOR(DNL_F32, 1, 0, 5),
                                   .weights = DNL_STRIDED(DNL_TENSOR(DNL_F32, 1, 0), 1, INT64_MAX)};
    dnl_op *op = dnl_inner_product(&desc, NULL);
    CHECK(op);
    dnl_destroy(op);
}

/* The most steps that a descriptor can put in a lane program. */
static void longest_epilogue(dnl_isa isa)
{
    problem p = {.kind = MATMUL, .options.max_isa = isa};
    p.tensor[SRC] = DNL_TENSOR(DNL_U8, 3, 5);
    p.tensor[WEIGHTS] = DNL_TENSOR(DNL_U8, 5, 17);
    p.tensor[DST] = DNL_TENSOR(DNL_F8_E4M3, 3, 17);
    p.tensor[BIAS] = DNL_TENSOR(DNL_F8_E4M3, 17);
    for (int role = SRC_SCALE; role < DST_ZERO; role++)
        p.tensor[role] = DNL_TENSOR(role == SRC_ZERO || role == WEIGHTS_ZERO ? DNL_U8 : DNL_F32, 1);
    for (int i = 0; i < DNL_MAX_POST; i++) {
        p.post[i] = dnl_pow(i % 2 ? 2.5f : 6);
        p.post[i].derivative = true;
        p.tensor[OPERAND + i] = DNL_TENSOR(DNL_F8_E4M3, 3, 17);
    }
    check_problem(&p);
}

static matrix sparse_matrix(dnl_tensor tensor, double value)
{
    matrix x = {tensor, buffer_sparse(&tensor)};
    for (cursor at = cursor_over(&tensor); at.inside; cursor_step(&at))
        set(&x, at.index[0], at.index[1], value);
    return x;
}

/* Beyond L3 even a short k prefetches, by either method, and a transposed A does so sooner. */
static void factors_from_memory(dnl_isa isa)
{
    const dnl_tensor sources[] = {DNL_TENSOR(DNL_F32, 100001, 64), DNL_TENSOR(DNL_F32, 400001, 9),
                                  DNL_STRIDED(DNL_TENSOR(DNL_F32, 30001, 21), 1, 30001)};
    for (int i = 0; i < COUNT(sources); i++) {
        problem p = {.kind = MATMUL, .options.max_isa = isa};
        p.tensor[SRC] = sources[i];
        p.tensor[WEIGHTS] = DNL_TENSOR(DNL_F32, sources[i].shape[1], 2 + 6 * i);
        p.tensor[DST] = DNL_TENSOR(DNL_F32, sources[i].shape[0], 2 + 6 * i);
        p.tensor[WEIGHTS].constant = true;
        check_problem(&p);
    }
}

static void huge_leading_dimensions(dnl_isa isa)
{
    if (!HAS_SPARSE_BUFFERS) {
        check_skip("it needs a sparse mapping of 64 GiB");
        return;
    }
    for (int variant = 0; variant < 8; variant++) {
        product p = {.a = sparse_matrix(laid_out(5, 5, variant & 1, 1 << 29), 1),
                     .b = sparse_matrix(laid_out(5, 16, variant & 2, 1 << 29), 1),
                     .c = sparse_matrix(laid_out(5, 16, variant & 4, 1 << 29), NAN)};
        expect_product(p, isa, 5);
    }
}

/* ---- Single dot products, in every element of each shape of output --------------------------- */

/* clang-format off */
static const struct dot {
    const char *name;
    dnl_type a_type, b_type;
    int repeats; /* of the four terms */
    double a[4], b[4], sum;
} dots[] = {
    {"infinities",  DNL_BF16, DNL_BF16, 1,     {INFINITY, 0, -INFINITY}, {0.79, 0.2, -0.2},        INFINITY},
    {"u8_pair",     DNL_U8,   DNL_S8,   1,     {255, 255},               {127, 127},               64770},
    {"s8_signs",    DNL_S8,   DNL_S8,   1,     {-47, -123, -10, 92},     {124, -40, 103, 24},      270},
    {"s8_lowest",   DNL_S8,   DNL_S8,   1,     {-128, -128, -128, -128}, {-128, -128, -128, -128}, 65536},
    {"u8_highest",  DNL_U8,   DNL_U8,   1,     {255, 255, 255, 255},     {255, 255, 255, 255},     260100},
    {"s8_by_u8",    DNL_S8,   DNL_U8,   1,     {-128, -128, -128, -128}, {255, 255, 255, 255},     -130560},
    {"beyond_f32",  DNL_U8,   DNL_S8,   1001,  {255, 255, 255, 2},       {127, 127, 127, 1},       97254157},
    {"wraps",       DNL_U8,   DNL_U8,   9001,  {255, 255, 255, 255},     {255, 255, 255, 254},     2338864845 - 4294967296},
    {"e4m3_top",    DNL_F8_E4M3, DNL_F8_E4M3, 1, {256, 448},             {1, 448},                 200960},
    {"e4m3_nan",    DNL_F32,  DNL_F8_E4M3, 1,  {1, 0},                   {1, NAN},                 NAN},
    {"f16_tiny",    DNL_F16,  DNL_F16,  1,     {0x1p-24},                {0x1p-24},                0x1p-48},
};
/* clang-format on */

static void check_dot(const struct dot *dot, dnl_isa isa)
{
    static const int shapes[][2] = {{1, 1}, {1, 40}, {17, 1}, {17, 33}};
    int k = 4 * dot->repeats;
    for (int i = 0; i < COUNT(shapes); i++) {
        int m = shapes[i][0], n = shapes[i][1];
        product p = {.a = full(dot->a_type, m, k, 0),
                     .b = full(dot->b_type, k, n, 0),
                     .c = full(ref_is_integer(dot->a_type) ? DNL_S32 : DNL_F32, m, n, -1)};
        for (cursor at = cursor_over(&p.a.tensor); at.inside; cursor_step(&at))
            set(&p.a, at.index[0], at.index[1], dot->a[at.index[1] % 4]);
        for (cursor at = cursor_over(&p.b.tensor); at.inside; cursor_step(&at))
            set(&p.b, at.index[0], at.index[1], dot->b[at.index[0] % 4]);
        expect_product(p, isa, dot->sum);
    }
}

/* ---- Single elements ------------------------------------------------------------------------- */

/* clang-format off */
static const struct element {
    dnl_type type;
    uint32_t bits;
    dnl_post_kind kind;
    double result, tolerance;
} elements[] = {
    {DNL_F8_E4M3, 0x78,       DNL_NO_POST, 256,      0},
    {DNL_F8_E4M3, 0x7E,       DNL_NO_POST, 448,      0},
    {DNL_F8_E4M3, 0x7F,       DNL_NO_POST, NAN,      0},
    {DNL_F32,     0x7F800000, DNL_GELU,    INFINITY, 0},
    {DNL_F32,     0x4129999A, DNL_GELU,    10.6f,    0},     /* 10.6 */
    {DNL_F32,     0xC1600000, DNL_GELU,    0,        1e-30}, /* -14 */
    {DNL_F32,     0x42C80000, DNL_TANH,    1,        0},     /* 100 */
    {DNL_F32,     0xC2C80000, DNL_SIGMOID, 0,        1e-30}, /* -100 */
    {DNL_F32,     0x7FC00000, DNL_RELU,    NAN,      0},
};
/* clang-format on */

static void check_element(const struct element *element, dnl_isa isa)
{
    uint8_t byte = (uint8_t)element->bits;
    float got = -1;
    dnl_map_desc desc = {.src = DNL_TENSOR(element->type, 1),
                         .dst = DNL_TENSOR(DNL_F32, 1),
                         .post = {{.kind = element->kind}},
                         .options.max_isa = isa};
    dnl_args args = {.src = element->type == DNL_F32 ? (const void *)&element->bits : &byte,
                     .dst = &got};
    dnl_op *op = dnl_map(&desc, NULL);
    CHECK(dnl_run(op, &args) == DNL_OK);
    range want = range_widened(range_of(element->result), 0, element->tolerance);
    CHECK_THAT(range_holds(want, got), "got %g, not %g", got, element->result);
    dnl_destroy(op);
}

/* A kernel that ran out of registers would still be right, but on the portable back end. Tails take
 * the most: those of n while B is interleaved, and those of k that end within a group. */
static void registers_suffice(dnl_isa isa)
{
    static const dnl_type types[][2] = {{DNL_F32, DNL_F32}, {DNL_BF16, DNL_BF16}, {DNL_U8, DNL_S8}};
    static const int widths[] = {2, 4, 7, 15, 23, 31, 47, 63, 79, 127}, depths[] = {7, 62, 215};
    for (int i = 0; i < 16 * 2 * COUNT(types) * COUNT(depths); i++) {
        int m = 1 + i % 16, k = depths[i / 32 % COUNT(depths)];
        const dnl_type *type = types[i / 32 / COUNT(depths)];
        for (int j = 0; j < COUNT(widths); j++) {
            int n = widths[j];
            dnl_matmul_desc desc = {.src = DNL_TENSOR(type[0], m, k),
                                    .weights = DNL_TENSOR(type[1], k, n),
                                    .options.max_isa = isa};
            if (i / 16 % 2)
                desc.weights = dnl_transposed(DNL_TENSOR(type[1], n, k));
            dnl_op *op = dnl_matmul(&desc, NULL);
            char text[256];
            CHECK_THAT(op && !strstr(dnl_describe(op, text, sizeof text), "because"),
                       "case %d, of %d x %d x %d, fell back", i, m, n, k);
            dnl_destroy(op);
        }
    }
}

int main(int argc, char **argv)
{
    check_begin(argc, argv);
    RUN_ON_EACH_ISA(beta_zero_ignores_nan);
    RUN_ON_EACH_ISA(empty_reduction);
    RUN_ON_EACH_ISA(empty_output);
    RUN_ON_EACH_ISA(next_row_stays_out);
    RUN_ON_EACH_ISA(long_bf16_sums);
    RUN_ON_EACH_ISA(against_guard_pages);
    RUN_ON_EACH_ISA(wide_leading_dimensions);
    RUN_ON_EACH_ISA(factors_from_memory);
    RUN_ON_EACH_ISA(huge_leading_dimensions);
    RUN_ON_EACH_ISA(gradient_of_a_dynamic_batch);
    RUN_ON_EACH_ISA(sum_type_of_another_size);
    RUN(operand_that_the_bias_needs);
    RUN(any_stride_without_elements);
    RUN_ON_EACH_ISA(longest_epilogue);
    RUN_ON_EACH_ISA(registers_suffice);

    check_isa_list list = check_isas();
    for (int level = 0; level < list.count; level++) {
        dnl_isa isa = list.isa[level];
        for (int i = 0; i < COUNT(dots); i++)
            if (check_test("dot/%s/%s", dots[i].name, check_isa_word(isa)))
                check_dot(&dots[i], isa);
        for (int i = 0; i < COUNT(elements); i++)
            if (check_test("element/%d/%s", i, check_isa_word(isa)))
                check_element(&elements[i], isa);
    }
    return check_end();
}
