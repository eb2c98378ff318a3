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

#include "../base/memory.h"
#include "../lanes/program.h"
#include "../platform/cpu.h"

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
