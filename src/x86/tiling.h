/* Chooses a product's format and register tile, by estimating the cycles of each candidate. */
#ifndef DNL_X86_TILING_H
#define DNL_X86_TILING_H

#include "broadcast.h"
#include "dot.h"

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
    /* But a narrow tile takes only a line from each row of groups, which is worse if those lines
     * crowd into a few cache sets. */
    bool crowds = tile->format.group > 1 && p->n * dnl_type_size(p->b) % 1024 == 0;
    bool comes_back = p->b_in_rows && p->m > tile->mr && p->m <= MANY_ROWS && !crowds;
    return step + step_in_l2 + (load_from_l2 + (comes_back ? scattered : 0)) * vectors;
}

/* The cycles to transpose one vector's width of a tile. */
static double dnl_turning_cycles(const dnl_backend *backend, const dnl_product *p, int rows)
{
    double shuffle = backend->cpu->speeds.shuffle;
    return p->woven ? 6 + rows * (1 + 7 * shuffle) : backend->lanes * (1 + 3 * shuffle);
}

DNL_COLD static double dnl_broadcast_tile_cycles(const dnl_backend *backend, const dnl_product *p,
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

/* Packing holds a whole row of B in registers. */
DNL_COLD static bool dnl_has_room_to_pack(const dnl_backend *backend, const dnl_tile *tile,
                                          int group)
{
    int vectors = tile->nr / backend->lanes;
    return tile->mr * vectors * tile->chains + dnl_interleave_registers(group, vectors) <=
           dnl_vector_registers(backend);
}

/* Cycles that tell tiles apart, but that their estimates leave out: a pass to interleave B, and
 * writing dst in pieces where whole rows would make one stream. */
DNL_COLD static double dnl_tile_handicap(const dnl_backend *backend, const dnl_product *p,
                                         const dnl_tile *tile)
{
    enum { SHORT_ROW = 1000 };
    bool needs_pass = p->b_in_rows && !tile->packs_b && tile->format.group > 1;
    return (needs_pass ? (double)p->k * (double)p->n / backend->lanes : 0) +
           (p->n <= SHORT_ROW ? (double)(p->m * dnl_div_up(p->n, tile->nr)) : 0);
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
        tile.nr = vectors * backend->lanes;
        tile.chains = 1;
        /* The first of several rows of tiles may have to pack B. */
        while (dnl_broadcast_registers(tile.format, tile.mr, vectors, 1) > registers ||
               (1 < tile.mr && tile.mr < p->m && !dnl_has_room_to_pack(backend, &tile, 1)))
            tile.mr--;
        if (p->woven && tile.mr < p->m)
            break;
        tile.chains = dnl_broadcast_chains(tile.format, registers, tile.mr, vectors, p->k);
        tile.cycles = dnl_broadcast_cycles(backend, p, &tile);
        tile.packs_b =
            !dnl_widens_b(tile.format) && dnl_has_room_to_pack(backend, &tile, tile.format.group);
        double cycles = tile.cycles + dnl_tile_handicap(backend, p, &tile);
        if (vectors == 1 || cycles < least) {
            least = cycles;
            *best = tile;
        }
    }
}

DNL_COLD static void dnl_choose_dot_tile(const dnl_backend *backend, const dnl_product *p,
                                         dnl_tile *tile)
{
    /* AVX2 takes a register to gather a tail that ends within a group. */
    int registers = dnl_vector_registers(backend) -
                    (backend->lanes == 8 && tile->format.group == 4 && p->k % 4);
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
