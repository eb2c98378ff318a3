/* The first half of planning a product: its method and register tile, and how each factor reaches
 * the kernel. It is a pure function of the shape and the machine, by estimated cycles. */
#ifndef DNL_OPS_PLAN_H
#define DNL_OPS_PLAN_H

#include "pack.h"

typedef struct dnl_factor {
    dnl_view view;
    bool constant;
} dnl_factor;

typedef struct dnl_problem {
    int64_t m, n, k;
    /* The points of the other dimensions: independent ones, and summed ones. */
    int64_t batch, k_batch;
    dnl_factor a, b;
    int dst_size; /* bytes in an element of dst */

    int64_t dst_row, dst_col; /* and from one of its rows, and columns, to the next */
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
DNL_COLD static bool dnl_takes_k(const dnl_problem *p, const dnl_tile *tile)
{
    int granule = dnl_granule(tile);
    return !(p->any_k && granule > 1) &&
           (p->k % granule == 0 || (dnl_takes_ragged_k(tile) && p->may_regroup && p->k > granule));
}

/* The k to tell a kernel that multiplies so much of it. */
DNL_COLD static int64_t dnl_kernel_k(const dnl_plan *plan, int64_t k)
{
    return plan->pads_k ? dnl_round_up(k, dnl_granule(&plan->tile)) : k;
}

/* Whether a kernel can read the factor's lines as they are. */
static bool dnl_reads_lines(const dnl_plan *plan, const dnl_view *view, dnl_type type)
{
    return view->type == type && dnl_k_is_adjacent(view) && !plan->pads_k;
}

DNL_COLD static dnl_access dnl_choose_a_access(const dnl_cpu *cpu, const dnl_problem *p,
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

DNL_COLD static dnl_access dnl_choose_b_access(const dnl_cpu *cpu, const dnl_problem *p,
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
DNL_COLD static double dnl_pack_cycles(const dnl_backend *backend, const dnl_view *view,
                                       int64_t along, int64_t across, double elements)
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
DNL_COLD static bool dnl_joins_rows(const dnl_problem *p, const dnl_plan *plan)
{
    const dnl_view *a = &p->a.view;
    return plan->method == DNL_METHOD_BROADCAST && dnl_k_is_adjacent(a) && a->line == p->k * a->k &&
           p->m >= DNL_JOINED_LINES && p->k % plan->tile.format.group == 0 && !p->any_k &&
           dnl_lanes_in_line(a, plan->tile.format.a, (double)p->k) < 2 * plan->lanes;
}

/* An A whose rows are adjacent is staged fastest as it lies. But a tile then reads a cache line at
 * each step, so those must be few, or not be needed again. Only the very last chunk may be short.
 */
DNL_COLD static bool dnl_stages_a_as_panels(const dnl_problem *p, const dnl_plan *plan)
{
    enum { FEWEST_ROWS = 5, FEW_STEPS = 64, FEW_TILES = 2 };
    return plan->a == DNL_STAGE_BLOCKS && plan->method == DNL_METHOD_BROADCAST && !p->any_m &&
           p->m >= FEWEST_ROWS && dnl_lines_are_adjacent(&p->a.view) &&
           !dnl_k_is_adjacent(&p->a.view) && (plan->mc >= p->m || plan->mc % plan->chunk == 0) &&
           (plan->kc <= (int64_t)FEW_STEPS * plan->tile.format.group ||
            p->n <= (int64_t)FEW_TILES * plan->tile.nr);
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
    if (plan->b == DNL_STAGE_BLOCKS && !plan->kernel_packs_b) {
        double lanes = n * dnl_lanes_in_line(b, plan->tile.format.b, k);
        /* A panel transposes whole groups as single lanes. */
        bool in_words = plan->tile.format.group * dnl_type_size(b->type) == 4 &&
                        p->k % plan->tile.format.group == 0;
        cycles += method == DNL_METHOD_DOT
                      ? dnl_pack_cycles(backend, b, b->k, b->line, lanes)
                      : dnl_pack_cycles(backend, b, b->line, b->k, in_words ? lanes : n * k);
    }
    double memory = dnl_memory_cycles(backend->cpu, p, plan);
    /* A dot tile reads both factors in short pieces, which are slow to come from beyond L2. */
    if (method == DNL_METHOD_DOT && memory > 0 && dnl_min(p->m, p->n) > 4)
        cycles *= 1.25;
    plan->waits_for_memory = memory > 1.2 * cycles;
    cycles = dnl_overlapped(cycles, memory);
    double vectors = turned && !product.woven ? n * (double)dnl_div_up(p->m, plan->tile.mr)
                                              : m * (double)dnl_div_up(p->n, backend->lanes);
    /* A turned tile writes a piece of many columns, which may crowd into a few cache sets. */
    double crowding = turned && dnl_rows_in_l1(p->dst_col) < 2 * (int64_t)backend->lanes ? 3 : 0;
    plan->cycles = cycles * (double)p->k_batch + vectors * (0.4 * p->epilogue_steps + crowding) +
                   2 * m * n * (turned ? p->strided_down : p->strided_operands);
    return true;
}

DNL_COLD static dnl_plan dnl_choose_method(const dnl_backend *backend, const dnl_problem *p)
{
    dnl_plan best, other;
    dnl_price_method(backend, p, DNL_METHOD_BROADCAST, &best);
    dnl_problem upright = *p, singly = *p;
    upright.strided_down = p->strided_operands;
    if (best.turned && dnl_price_method(backend, &upright, DNL_METHOD_BROADCAST, &other) &&
        other.cycles < best.cycles)
        best = other;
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
