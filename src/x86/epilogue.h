/* Runs a kernel's lane program on a tile: in the tile's own registers if it is short and fits, and
 * otherwise in a loop over a copy of the tile on the stack. */
#ifndef DNL_X86_EPILOGUE_H
#define DNL_X86_EPILOGUE_H

#include "lanes.h"

/* Longer than this, an unrolled epilogue costs more in creation time and instruction cache than the
 * trip through the stack does. */
enum { DNL_LONGEST_UNROLLED_EPILOGUE = 200 };

/* Runs the program on a tile's first `rows` rows, as many vectors at a time as there are registers
 * for. Their inputs are at `copy`, or in the tile's registers if that is null. */
DNL_COLD static void dnl_emit_program_rows(dnl_lowering *l, const dnl_registers *tile, int rows,
                                           const dnl_rm *copy)
{
    dnl_generator *g = l->g;
    int aimed[2] = {-1, -1}, total = rows * tile->vectors;
    int each = l->live - (l->has_input && !copy); /* the registers to find for each vector */

    DNL_MARK(g->x, "epilogue: the lane program, on %d x %d vectors", rows, tile->vectors);
    for (int first = 0; first < total;) {
        int room = each ? (dnl_free_count(g) - DNL_STEP_REGISTERS - 1) / each : total;
        int passes = (int)dnl_div_up(total - first, dnl_max(1, dnl_min(room, l->at_once)));
        int count = (int)dnl_div_up(total - first, passes);
        dnl_spot spots[DNL_MAX_SPOTS];
        for (int i = 0; i < count; i++) {
            int index = first + i, vector = index % tile->vectors;
            dnl_spot spot = {index / tile->vectors, vector, dnl_lanes_in(g, tile->cols, vector),
                             copy ? dnl_take(g) : tile->reg[index]};
            if (copy)
                dnl_x86_vm(g->x, DNL_VMOVUPS, spot.reg,
                           dnl_moved(*copy, (int64_t)index * g->x->width));
            spots[i] = spot;
        }
        dnl_lower_program(l, spots, count, aimed);
        first += count;
    }
}

/* Frees the tile's registers. */
DNL_COLD static void dnl_emit_tile_copy(dnl_generator *g, const dnl_registers *tile, dnl_rm copy)
{
    for (int i = 0; i < tile->rows * tile->vectors; i++)
        dnl_x86_mv(g->x, DNL_VMOVUPS_TO, dnl_moved(copy, (int64_t)i * g->x->width), tile->reg[i]);
    dnl_give_tile(g, tile);
}

DNL_COLD static void dnl_emit_program_loop(dnl_lowering *l, const dnl_registers *tile)
{
    dnl_generator *g = l->g;
    dnl_x86 *x = g->x;
    DNL_MARK(x, "copy the tile to the stack, for the epilogue to loop over");
    dnl_rm copy = dnl_local(DNL_FRAME_TILE);
    dnl_emit_tile_copy(g, tile, copy);

    /* Narrow tiles go several rows at a time, to have enough vectors in flight. */
    int rows = (int)dnl_min(tile->rows, dnl_max(1, DNL_MAX_SPOTS / tile->vectors));
    int passes = tile->rows / rows;
    dnl_x86_rm(x, DNL_X_LEA, DNL_A, copy);
    copy = dnl_mem(DNL_A, 0);
    dnl_loop loop = dnl_emit_fixed_loop(g, DNL_COUNTER, passes);
    dnl_emit_program_rows(l, tile, rows, &copy);
    dnl_x86_ri(x, DNL_X_ADD_I, DNL_A, (int64_t)rows * tile->vectors * x->width);
    dnl_x86_ri(x, DNL_X_ADD_I, DNL_ROW, rows);
    dnl_emit_loop_end(g, loop);
    dnl_emit_program_rows(l, tile, tile->rows % rows, &copy);
    dnl_x86_ri(x, DNL_X_SUB_I, DNL_ROW, (int64_t)passes * rows);
}

static void dnl_emit_epilogue(dnl_lowering *l, const dnl_registers *tile)
{
    int vectors = tile->rows * tile->vectors;
    bool fits = dnl_free_count(l->g) >= l->live - 1 + DNL_STEP_REGISTERS;
    bool brief = l->instructions * vectors <= DNL_LONGEST_UNROLLED_EPILOGUE || tile->rows == 1 ||
                 vectors <= DNL_MAX_SPOTS;
    if (!l->has_input || (fits && brief))
        dnl_emit_program_rows(l, tile, tile->rows, NULL);
    else
        dnl_emit_program_loop(l, tile);
}

#endif
