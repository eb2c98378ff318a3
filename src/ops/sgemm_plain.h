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

#include "matmul.h"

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
