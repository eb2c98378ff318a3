/* Prefetching, spread thinly through the k loop so that it never waits for a fill buffer.
 *
 * The caller lists the regions that its next calls will read. A cursor walks them a few lines each
 * time round the loop, whatever tile that is in, and pulls them into L2. */
#ifndef DNL_X86_PREFETCH_H
#define DNL_X86_PREFETCH_H

#include "generator.h"

#define DNL_REGION(field) dnl_mem(DNL_TEMP, offsetof(dnl_region, field))

/* Aims the cursor at the region in DNL_TEMP. At the end of the list, DNL_AHEAD_END becomes 0. */
DNL_COLD static void dnl_emit_enter_region(dnl_generator *g)
{
    dnl_x86 *x = g->x;
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(DNL_FRAME_REGION), DNL_TEMP);
    dnl_x86_rm(x, DNL_X_MOV, DNL_AHEAD, DNL_REGION(rows));
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(DNL_FRAME_ROWS_AHEAD), DNL_AHEAD);
    dnl_x86_ri(x, DNL_X_MOV_I, DNL_AHEAD_END, 0);
    dnl_x86_ri(x, DNL_X_CMP_I, DNL_AHEAD, 0);
    dnl_label last = dnl_x86_jump_ahead(x, DNL_IF_ZERO);
    dnl_x86_rm(x, DNL_X_MOV, DNL_AHEAD, DNL_REGION(start));
    dnl_x86_rm(x, DNL_X_MOV, DNL_AHEAD_END, DNL_REGION(row_bytes));
    dnl_x86_rm(x, DNL_X_ADD, DNL_AHEAD_END, dnl_reg(DNL_AHEAD));
    dnl_x86_ri(x, DNL_X_AND_I, DNL_AHEAD, -DNL_CACHE_LINE);
    dnl_x86_land(x, last);
}

static void dnl_emit_prefetch_start(dnl_generator *g)
{
    dnl_x86_rm(g->x, DNL_X_MOV, DNL_TEMP, DNL_ARGUMENT(ahead));
    dnl_emit_enter_region(g);
}

/* Fetches the cursor's next `bytes`, in whole lines. */
DNL_COLD static void dnl_emit_prefetch(dnl_generator *g, double bytes)
{
    enum { MOST_LINES = 8 }; /* more would only wait for fill buffers */
    dnl_x86 *x = g->x;
    int lines =
        bytes < MOST_LINES * DNL_CACHE_LINE ? (int)bytes / DNL_CACHE_LINE + 1 : (int)MOST_LINES;
    DNL_MARK(x, "prefetch for later calls");
    dnl_x86_ri(x, DNL_X_CMP_I, DNL_AHEAD_END, 0);
    dnl_label done = dnl_x86_jump_ahead(x, DNL_IF_ZERO);
    int streams = g->desc->prefetch_streams ? g->desc->prefetch_streams : 1;
    lines = (int)dnl_div_up(lines, streams);
    for (int i = 0; i < lines * streams; i++)
        dnl_x86_m(x, DNL_X_PREFETCHT1,
                  dnl_mem(DNL_AHEAD, (int64_t)(i % lines) * DNL_CACHE_LINE +
                                         i / lines * g->desc->prefetch_gap));
    dnl_x86_ri(x, DNL_X_ADD_I, DNL_AHEAD, (int64_t)lines * DNL_CACHE_LINE);
    dnl_x86_rm(x, DNL_X_CMP, DNL_AHEAD, dnl_reg(DNL_AHEAD_END));
    dnl_label same_row = dnl_x86_jump_ahead(x, DNL_IF_BELOW);

    dnl_x86_rm(x, DNL_X_MOV, DNL_TEMP, dnl_local(DNL_FRAME_REGION));
    dnl_x86_rm(x, DNL_X_ADD, DNL_AHEAD_END, DNL_REGION(stride));
    dnl_x86_rm(x, DNL_X_MOV, DNL_AHEAD, dnl_reg(DNL_AHEAD_END));
    dnl_x86_rm(x, DNL_X_SUB, DNL_AHEAD, DNL_REGION(row_bytes));
    dnl_x86_ri(x, DNL_X_AND_I, DNL_AHEAD, -DNL_CACHE_LINE);
    dnl_x86_mi(x, DNL_X_SUB_I, dnl_local(DNL_FRAME_ROWS_AHEAD), 1);
    dnl_label same_region = dnl_x86_jump_ahead(x, DNL_IF_NOT_ZERO);

    dnl_x86_ri(x, DNL_X_ADD_I, DNL_TEMP, sizeof(dnl_region));
    dnl_emit_enter_region(g);
    dnl_x86_land(x, done);
    dnl_x86_land(x, same_row);
    dnl_x86_land(x, same_region);
}

/* Asks for a tile's lines in one operand, if its columns are adjacent. */
static void dnl_emit_prefetch_tile(dnl_generator *g, int slot, const dnl_registers *tile)
{
    const dnl_layout *layout = &g->desc->layout[slot];
    if (layout->col < 1 || layout->col > 4)
        return;
    DNL_MARK(g->x, "prefetch for the epilogue");
    dnl_rm corner = dnl_emit_address(g, DNL_LOADS, slot);
    for (int row = 0; row < tile->rows; row++)
        for (int64_t byte = 0; byte < tile->cols * layout->col; byte += DNL_CACHE_LINE)
            dnl_x86_m(g->x, DNL_X_PREFETCHT1, dnl_moved(corner, row * layout->row + byte));
}

/* Asks for what a tile's epilogue will write, and for the partial sums that it will read. */
static void dnl_emit_prefetch_output(dnl_generator *g, const dnl_registers *tile)
{
    const dnl_program *program = g->desc->program;
    int output = program->steps[program->count - 1].slot;
    dnl_emit_prefetch_tile(g, output, tile);
    if (g->desc->resumes && output != DNL_SLOT_PARTIAL)
        dnl_emit_prefetch_tile(g, DNL_SLOT_PARTIAL, tile);
}

#endif
