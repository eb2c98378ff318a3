/* The portable back end, for where no code can be generated. It chooses a product's tile, and
 * builds a kernel by filling in the numbers that the loops in kernels.h read. */
#ifndef DNL_PORTABLE_BACKEND_H
#define DNL_PORTABLE_BACKEND_H

#include "kernels.h"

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
