/* A kernel's entry and exit, under the two calling conventions of x86-64. */
#ifndef DNL_X86_CONVENTION_H
#define DNL_X86_CONVENTION_H

#include "generator.h"

typedef enum dnl_convention { DNL_SYSTEM_V, DNL_WIN64 } dnl_convention;

enum { DNL_MOST_SAVED = 2 + DNL_MOST_HELD };

/* The registers that the kernel uses and the convention preserves. */
DNL_COLD static int dnl_saved_registers(const dnl_generator *g, dnl_convention convention,
                                        int saved[DNL_MOST_SAVED])
{
    int count = 0;
    if (convention == DNL_WIN64) {
        saved[count++] = DNL_RSI;
        saved[count++] = DNL_RDI;
    }
    if (g->desc->prefetch_rate > 0) {
        saved[count++] = DNL_AHEAD;
        saved[count++] = DNL_AHEAD_END;
    }
    int held[DNL_MOST_HELD];
    for (int i = dnl_held_slots(g, held) - 1; i >= 0; i--)
        saved[count++] = DNL_HELD + i;
    return count;
}

/* Win64 also preserves the low 16 bytes of vector registers 6 to 15. */
DNL_COLD static void dnl_emit_win64_vectors(dnl_generator *g, dnl_vector_op move)
{
    for (int reg = 6; reg < 16; reg++)
        dnl_x86_vm(g->x, move, reg, dnl_sized(dnl_local(DNL_FRAME_SAVED + 16 * (reg - 6)), 16));
}

/* Returns where the function starts. `extra` is the stack wanted from DNL_FRAME_BYTES on. */
DNL_COLD static dnl_label dnl_emit_entry(dnl_generator *g, dnl_convention convention, int extra)
{
    enum { CODE_ALIGNMENT = 16, FRAME_ALIGNMENT = 64, PAGE = 4096 };
    dnl_x86 *x = g->x;
    while (x->size % CODE_ALIGNMENT && !x->error)
        dnl_x86_bare(x, DNL_X_INT3);
    dnl_label start = dnl_x86_here(x);

    int saved[DNL_MOST_SAVED], count = dnl_saved_registers(g, convention, saved);
    DNL_MARK(x, "entry");
    dnl_x86_m(x, DNL_X_PUSH, dnl_reg(DNL_RBP));
    dnl_x86_rm(x, DNL_X_MOV, DNL_RBP, dnl_reg(DNL_RSP));
    for (int i = 0; i < count; i++)
        dnl_x86_m(x, DNL_X_PUSH, dnl_reg(saved[i]));
    /* Windows grows a stack page by page, so a large frame touches each in turn. */
    for (int depth = PAGE - FRAME_ALIGNMENT; depth < DNL_FRAME_BYTES + extra; depth += PAGE)
        dnl_x86_rm(x, DNL_X_MOV, DNL_RAX, dnl_mem(DNL_RSP, -depth));
    dnl_x86_ri(x, DNL_X_SUB_I, DNL_RSP, DNL_FRAME_BYTES + extra);
    dnl_x86_ri(x, DNL_X_AND_I, DNL_RSP, -FRAME_ALIGNMENT);
    if (convention == DNL_WIN64) {
        dnl_emit_win64_vectors(g, DNL_VMOVUPS_TO);
        dnl_x86_rm(x, DNL_X_MOV, DNL_CALL, dnl_reg(DNL_RCX));
    }
    int held[DNL_MOST_HELD];
    for (int i = dnl_held_slots(g, held) - 1; i >= 0; i--)
        dnl_x86_rm(x, DNL_X_MOV, DNL_HELD + i, dnl_slot_argument(held[i]));
    return start;
}

DNL_COLD static void dnl_emit_exit(dnl_generator *g, dnl_convention convention)
{
    dnl_x86 *x = g->x;
    int saved[DNL_MOST_SAVED], count = dnl_saved_registers(g, convention, saved);
    DNL_MARK(x, "exit");
    dnl_x86_bare(x, DNL_X_VZEROUPPER); /* or the caller's SSE code would crawl */
    if (convention == DNL_WIN64)
        dnl_emit_win64_vectors(g, DNL_VMOVUPS);
    dnl_x86_rm(x, DNL_X_LEA, DNL_RSP, dnl_mem(DNL_RBP, (int64_t)-8 * count));
    while (count)
        dnl_x86_m(x, DNL_X_POP, dnl_reg(saved[--count]));
    dnl_x86_m(x, DNL_X_POP, dnl_reg(DNL_RBP));
    dnl_x86_bare(x, DNL_X_RET);
}

#endif
