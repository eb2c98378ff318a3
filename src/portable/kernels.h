/* The portable kernels: the loops over a kernel's elements, a patch at a time.
 *
 * A patch is as much as one of the interpreter's registers holds, which is several register tiles.
 * Its sums go to the first register, and the interpreter takes them from there. */
#ifndef DNL_PORTABLE_KERNELS_H
#define DNL_PORTABLE_KERNELS_H

#include "interpreter.h"
#include "product.h"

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
