/* Makes vectors of groups from a B whose columns are adjacent, as the kernel reads it.
 *
 * Each of a group's rows is loaded as one whole vector, which has the columns of `group` vectors of
 * groups. Unpacking interleaves rows only within each 16 bytes, so a permutation first deals the
 * columns out to those parts, four at a time. For pairs, in AVX2:
 *
 *     loaded      0 1 2 3 4 5 6 7 | 8 9 A B C D E F
 *     dealt       0 1 2 3 8 9 A B | 4 5 6 7 C D E F
 *     low halves  00  11  22  33  | 44  55  66  77
 */
#ifndef DNL_X86_INTERLEAVE_H
#define DNL_X86_INTERLEAVE_H

#include "access.h"

/* The registers that it takes to make a row of so many vectors, those included. */
DNL_COLD static int dnl_interleave_registers(int group, int vectors)
{
    return (int)dnl_max(vectors + 1, group == 4 && vectors <= 2 ? 4 : group + 1);
}

/* Interleaves the elements of two registers into the first, and the second if `both` are wanted. */
DNL_COLD static void dnl_emit_unpack(dnl_generator *g, int size, int *low, int *high, bool both)
{
    int first = *low, second = *high;
    *low = both ? dnl_take(g) : first;
    dnl_x86_vvv(g->x, size == 1 ? DNL_VPUNPCKLBW : DNL_VPUNPCKLWD, *low, first, second);
    if (both)
        dnl_x86_vvv(g->x, size == 1 ? DNL_VPUNPCKHBW : DNL_VPUNPCKHWD, second, first, second);
    dnl_give(g, both ? first : second);
}

/* Loads the first `depth` of a pair of rows, `stride` apart, and deals out their columns. */
DNL_COLD static void dnl_emit_dealt_rows(dnl_generator *g, dnl_span span, int64_t stride, int depth,
                                         int reg[2])
{
    uint32_t words[16];
    for (int i = 0; i < g->lanes; i++)
        words[i] =
            (uint32_t)((i % 4 / span.size * g->lanes / 4 + i / 4) * span.size + i % span.size);
    bool whole = span.count * span.size == g->x->width;
    dnl_rm rows[] = {span.at, dnl_moved(span.at, stride)};
    for (int i = 0; i < 2; i++) {
        reg[i] = i < depth ? dnl_take(g) : dnl_take_zero(g);
        span.at = rows[i];
        if (i < depth && !whole)
            dnl_emit_load_bytes(g, reg[i], span);
    }
    int order = dnl_take(g);
    dnl_x86_vm(g->x, DNL_VMOVUPS, order, dnl_x86_constant(g->x, words, g->x->width));
    for (int i = 0; i < 2 && i < depth; i++)
        dnl_x86_vvm(g->x, DNL_VPERMPS, reg[i], order, whole ? rows[i] : dnl_reg(reg[i]));
    dnl_give(g, order);
}

/* Interleaves at most a vector of each of `depth` rows. The rest of each group is zeros. */
DNL_COLD static void dnl_emit_interleave(dnl_generator *g, dnl_span span, int64_t stride, int depth,
                                         dnl_rm *result)
{
    int vectors = (int)dnl_div_up(span.count, g->lanes), pairs[2][2];
    for (int i = 0; i < 2 / span.size; i++) {
        dnl_emit_dealt_rows(g, span, stride, depth - 2 * i, pairs[i]);
        dnl_emit_unpack(g, span.size, &pairs[i][0], &pairs[i][1], vectors > 2 / span.size);
        span.at = dnl_moved(span.at, 2 * stride);
    }
    for (int v = 0; v < vectors; v++) {
        if (span.size == 1 && v % 2 == 0)
            dnl_emit_unpack(g, 2, &pairs[0][v / 2], &pairs[1][v / 2], v + 1 < vectors);
        result[v] = dnl_reg(span.size == 1 ? pairs[v % 2][v / 2] : pairs[0][v]);
    }
}

#endif
