/* A register tile with k in the lanes, for when there are too few columns to fill them, or too few
 * rows to pay for transposing B.
 *
 * Each element is a dot product of a row of A and a column of B, summed in a vector of its own,
 * a few columns at a time. A tree of merges then adds up each vector's lanes and lines the totals
 * up side by side, so the tile ends as one vector a row, like any other. */
#ifndef DNL_X86_DOT_H
#define DNL_X86_DOT_H

#include "multiply.h"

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
DNL_COLD static void dnl_emit_merge(dnl_generator *g, int left, int right, int cols)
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
