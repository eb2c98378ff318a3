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

#include "shares.h"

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
    enum { SHORT_K = 256, VERY_SHORT_K = 32, FEW_ROWS = 48 };
    int64_t budget = dnl_b_block_budget(cpu);
    /* With a short k, writing dst is much of the work, and that is fastest in long rows. */
    bool heavy_dst = (p->k < SHORT_K && p->batch * p->m * p->n * p->dst_size > cpu->l2_bytes) ||
                     (p->k <= VERY_SHORT_K && p->m <= FEW_ROWS && plan->kernel_packs_b &&
                      plan->tile.nr >= DNL_WIDE_TILE);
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
