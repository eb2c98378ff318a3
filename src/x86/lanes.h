/* Lowers a lane program to AVX2 or AVX-512.
 *
 * It runs on a few vectors at once, step by step, so that their dependency chains overlap. A value
 * holds a register from its step to its last use. Constants, and loads that the very next step
 * consumes, stay in memory, where an instruction can read one of them. Loads are scarcer than
 * arithmetic though, so what all the vectors share is fetched once, if there is a register to
 * spare. */
#ifndef DNL_X86_LANES_H
#define DNL_X86_LANES_H

#include "access.h"

enum {
    DNL_MAX_SPOTS = 8, /* two ports with a latency of four cycles */
    /* What one step may need besides the values: operands fetched from memory, a blend's mask, or
     * the parts of a narrow store. */
    DNL_STEP_REGISTERS = 2
};

/* One vector of a tile. */
typedef struct dnl_spot {
    int row, vector, count;
    int reg; /* its input before the program runs, and its last value afterwards */
} dnl_spot;

typedef struct dnl_lowering {
    dnl_generator *g;
    const dnl_program *program;
    int live;         /* the most values that hold a register at once */
    int instructions; /* for one vector, roughly */
    int at_once;      /* the most vectors to run it on together */
    bool has_input;
    int16_t last_use[DNL_MAX_STEPS];
    uint8_t reg[DNL_MAX_STEPS][DNL_MAX_SPOTS];

    /* The step being lowered. */
    int step, spot, count; /* the last is of the spots */
    const dnl_spot *spots;
    int spare;              /* registers that no value needs */
    uint32_t shared_inputs; /* a bit for each of the step's inputs that is fetched once */
    uint32_t spent;         /* registers that are free once its instruction has read them */
} dnl_lowering;

/* Whether a value is fetched only by the step that uses it. */
DNL_ALWAYS_INLINE bool dnl_is_lazy(const dnl_lowering *l, dnl_value v)
{
    int op = l->program->steps[v].op;
    return op == DNL_LANE_CONSTANT || (op == DNL_LANE_LOAD && l->last_use[v] == v + 1);
}

static inline bool dnl_is_shared(const dnl_lowering *l, dnl_value v)
{
    const int16_t *in = l->program->steps[l->step].in;
    for (int i = 0; l->shared_inputs >> i; i++)
        if (l->shared_inputs >> i & 1 && in[i] == v)
            return true;
    return false;
}

static inline bool dnl_stays_in_memory(const dnl_lowering *l, dnl_value v)
{
    return dnl_is_lazy(l, v) && !dnl_is_shared(l, v);
}

DNL_COLD static void dnl_prepare_lowering(dnl_lowering *l, dnl_generator *g,
                                          const dnl_program *program)
{
    l->g = g;
    l->program = program;
    l->live = 1;
    l->instructions = 0;
    l->at_once = DNL_MAX_SPOTS;
    l->has_input = false;
    dnl_program_last_uses(program, l->last_use);

    uint8_t dying[DNL_MAX_STEPS]; /* the values whose last use is each step */
    memset(dying, 0, (size_t)program->count);
    for (int i = 0; i < program->count; i++)
        l->has_input |= program->steps[i].op == DNL_LANE_INPUT;
    int live = l->has_input; /* the input has its register from the start */
    for (int i = 0; i < program->count; i++) {
        int op = program->steps[i].op;
        if (dnl_is_lazy(l, i))
            continue;
        live -= dying[i];
        l->instructions += op != DNL_LANE_INPUT;
        if (op == DNL_LANE_STORE)
            continue;
        live += op != DNL_LANE_INPUT;
        dying[l->last_use[i]]++;
        l->live = (int)dnl_max(l->live, live);
    }
}

/* ---- Operands -------------------------------------------------------------------------------- */

static dnl_span dnl_step_span(const dnl_lowering *l, const dnl_step *step)
{
    const dnl_layout *layout = &l->g->desc->layout[step->slot];
    const dnl_spot *spot = &l->spots[l->spot];
    dnl_rm corner = dnl_mem(step->op == DNL_LANE_LOAD ? DNL_LOADS : DNL_STORES, step->imm);
    return dnl_span_of(l->g, dnl_within(l->g, corner, layout, spot->row, spot->vector), layout,
                       dnl_type_size((dnl_type)step->type), spot->count);
}

/* Loads a constant or an element into a new register. */
static int dnl_fetch(dnl_lowering *l, dnl_value v)
{
    const dnl_step *step = &l->program->steps[v];
    uint32_t bits = (uint32_t)step->imm;
    int reg = dnl_take(l->g);
    if (step->op == DNL_LANE_LOAD)
        dnl_emit_load(l->g, reg, dnl_step_span(l, step), dnl_extension((dnl_type)step->type));
    else if (bits == 0)
        dnl_emit_zero(l->g, reg);
    else
        dnl_x86_vm(l->g->x, DNL_VBROADCASTSS, reg, dnl_x86_constant(l->g->x, &bits, 4));
    return reg;
}

static inline bool dnl_dies_here(const dnl_lowering *l, dnl_value v)
{
    return !dnl_is_lazy(l, v) && l->last_use[v] == l->step;
}

static int dnl_in_register(dnl_lowering *l, dnl_value v)
{
    bool fetched = dnl_stays_in_memory(l, v);
    int reg = fetched ? dnl_fetch(l, v) : l->reg[v][l->spot];
    if (fetched || dnl_dies_here(l, v))
        l->spent |= 1U << reg;
    return reg;
}

/* A value as an r/m operand: in memory if an instruction can read it there. */
DNL_COLD static dnl_rm dnl_anywhere(dnl_lowering *l, dnl_value v)
{
    const dnl_step *step = &l->program->steps[v];
    dnl_generator *g = l->g;
    if (!dnl_stays_in_memory(l, v))
        return dnl_reg(dnl_in_register(l, v));
    if (step->op == DNL_LANE_CONSTANT) {
        uint32_t bits = (uint32_t)step->imm;
        uint32_t vector[8] = {bits, bits, bits, bits, bits, bits, bits, bits};
        return dnl_is_avx512(g) ? dnl_broadcast(dnl_x86_constant(g->x, &bits, 4))
                                : dnl_x86_constant(g->x, vector, sizeof vector);
    }
    dnl_span span = dnl_step_span(l, step);
    if (dnl_is_whole_vector(g, span))
        return span.at;
    if (span.size == 4 && span.stride == 0 && span.count == 16) /* only AVX-512 has so many */
        return dnl_broadcast(span.at);
    return dnl_reg(dnl_in_register(l, v));
}

static void dnl_free_spent(dnl_lowering *l)
{
    l->g->free |= l->spent;
    l->spent = 0;
}

/* A register for the result, which may be one of the operands'. */
static int dnl_result(dnl_lowering *l)
{
    dnl_free_spent(l);
    return dnl_take(l->g);
}

/* ---- Steps ----------------------------------------------------------------------------------- */

/* An FMA overwrites one of its operands. The digits in its name give their order in a * b + c, and
 * the table has the forms 132, 213 and 231 one after the other. */
DNL_COLD static int dnl_lower_fma(dnl_lowering *l, const dnl_step *step)
{
    int form = step->op == DNL_LANE_FMA ? DNL_VFMADD132PS : DNL_VFNMADD132PS;
    dnl_value a = step->in[0], b = step->in[1], c = step->in[2];
    if (dnl_stays_in_memory(l, a) || (dnl_dies_here(l, b) && !dnl_dies_here(l, a))) {
        a = step->in[1];
        b = step->in[0];
    }

    int to;
    dnl_value second = a, third = b;
    if (dnl_dies_here(l, a) && !dnl_dies_here(l, c)) {
        bool c_last = !dnl_stays_in_memory(l, b);
        to = dnl_in_register(l, a);
        second = c_last ? b : c;
        third = c_last ? c : b;
        form += c_last;
    } else if (dnl_dies_here(l, c) || dnl_stays_in_memory(l, c)) {
        to = dnl_in_register(l, c);
        form += 2;
    } else {
        to = dnl_take(l->g);
        dnl_x86_vm(l->g->x, DNL_VMOVUPS, to, dnl_reg(dnl_in_register(l, c)));
        form += 2;
    }
    int reg = dnl_in_register(l, second);
    dnl_x86_vvm(l->g->x, (dnl_vector_op)form, to, reg, dnl_anywhere(l, third));
    l->spent &= ~(1U << to);
    return to;
}

DNL_COLD static int dnl_lower_select(dnl_lowering *l, const dnl_step *step)
{
    static const uint8_t predicates[] = {0x00, 0x04, 0x11, 0x12}; /* by dnl_comparison, all quiet */
    dnl_generator *g = l->g;
    int a = dnl_in_register(l, step->in[0]);
    dnl_rm b = dnl_anywhere(l, step->in[1]);
    for (int i = 2; i < 4; i++) /* a compared value may also be a chosen one */
        if (!dnl_stays_in_memory(l, step->in[i]))
            l->spent &= ~(1U << l->reg[step->in[i]][l->spot]);
    dnl_free_spent(l);
    int mask = dnl_is_avx512(g) ? (int)DNL_MASK_SELECT : dnl_take(g);
    dnl_x86_vvmi(g->x, DNL_VCMPPS, mask, a, b, predicates[step->imm]);

    int otherwise = dnl_in_register(l, step->in[3]);
    dnl_rm then = dnl_anywhere(l, step->in[2]);
    if (!dnl_is_avx512(g))
        l->spent |= 1U << mask;
    int to = dnl_result(l);
    if (dnl_is_avx512(g))
        dnl_x86_vvm(g->x, DNL_VBLENDMPS, to, otherwise, dnl_masked(then, mask, false));
    else
        dnl_x86_vvmi(g->x, DNL_VBLENDVPS, to, otherwise, then, mask << 4);
    return to;
}

DNL_COLD static int dnl_lower_from_f16(dnl_lowering *l, dnl_value v)
{
    const dnl_step *source = &l->program->steps[v];
    if (dnl_stays_in_memory(l, v) && source->type == DNL_F16) {
        int to = dnl_take(l->g);
        dnl_emit_load(l->g, to, dnl_step_span(l, source), DNL_VCVTPH2PS);
        return to;
    }
    int from = dnl_in_register(l, v), to = dnl_result(l);
    dnl_emit_truncate(l->g, to, from, 2);
    dnl_x86_vm(l->g->x, DNL_VCVTPH2PS, to, dnl_reg(to));
    return to;
}

enum { DNL_NEAREST_EVEN = 0, DNL_QUIETLY = 8 }; /* in the immediate of an instruction that rounds */

/* Halves that go straight to a store need not be spread over the lanes first. */
static bool dnl_stays_packed(const dnl_lowering *l, dnl_value v)
{
    const dnl_step *step = &l->program->steps[v];
    return step->op == DNL_LANE_TO_F16 && l->last_use[v] == v + 1 && step[1].op == DNL_LANE_STORE &&
           step[1].type == DNL_F16;
}

static int dnl_lower_to_f16(dnl_lowering *l, dnl_value v)
{
    int from = dnl_in_register(l, v), to = dnl_result(l);
    dnl_x86_mvi(l->g->x, DNL_VCVTPS2PH_TO, dnl_reg(to), from, DNL_NEAREST_EVEN);
    if (!dnl_stays_packed(l, l->step))
        dnl_x86_vm(l->g->x, DNL_VPMOVZXWD, to, dnl_reg(to));
    return to;
}

/* One instruction can round two whole vectors of a product, and one store then writes both. Returns
 * whether this spot and the next are such a pair. */
static bool dnl_rounds_a_pair(const dnl_lowering *l, const dnl_step *step)
{
    const dnl_spot *spot = &l->spots[l->spot];
    const dnl_layout *layout = &l->g->desc->layout[step->slot];
    if (dnl_rounds_exactly(l->g) || l->spot + 1 == l->count || layout->col != 2 ||
        spot[0].count + spot[1].count < 2 * l->g->lanes)
        return false;
    return (spot[1].row - spot[0].row) * layout->row +
               (spot[1].vector - spot[0].vector) * l->g->x->width / 2 ==
           l->g->x->width / 2;
}

static int dnl_lower_store(dnl_lowering *l, const dnl_step *step)
{
    int from = dnl_in_register(l, step->in[0]);
    dnl_span span = dnl_step_span(l, step);
    if (dnl_stays_packed(l, step->in[0])) {
        dnl_emit_packed_store(l->g, span, from);
    } else if (step->type != DNL_ROUNDED_BF16) {
        dnl_emit_store(l->g, span, from);
    } else if (dnl_rounds_a_pair(l, step)) {
        l->spot++;
        int next = dnl_in_register(l, step->in[0]), both = dnl_take(l->g);
        dnl_x86_vvv(l->g->x, DNL_VCVTNE2PS2BF16, both, next, from);
        dnl_x86_mv(l->g->x, DNL_VMOVUPS_TO, span.at, both);
        dnl_give(l->g, both);
    } else {
        dnl_emit_rounding_store(l->g, span, from);
    }
    return from;
}

DNL_COLD static int dnl_lower_unary(dnl_lowering *l, const dnl_step *step, dnl_vector_op op,
                                    int immediate)
{
    int from = dnl_in_register(l, step->in[0]), to = dnl_result(l);
    dnl_x86_vmi(l->g->x, op, to, dnl_reg(from), immediate);
    return to;
}

static int dnl_lower_binary(dnl_lowering *l, const dnl_step *step, dnl_vector_op op, bool commutes)
{
    bool swap = commutes && dnl_stays_in_memory(l, step->in[0]);
    int a = dnl_in_register(l, step->in[swap]);
    dnl_rm b = dnl_anywhere(l, step->in[!swap]);
    int to = dnl_result(l);
    dnl_x86_vvm(l->g->x, op, to, a, b);
    return to;
}

/* Returns the register of the step's value. */
DNL_COLD static int dnl_lower_step(dnl_lowering *l, const dnl_step *step)
{
    switch ((dnl_lane_op)step->op) {
    case DNL_LANE_INPUT: return l->spots[l->spot].reg;
    case DNL_LANE_CONSTANT:
    case DNL_LANE_LOAD: return dnl_fetch(l, l->step);
    case DNL_LANE_STORE: return dnl_lower_store(l, step);
    case DNL_LANE_ADD: return dnl_lower_binary(l, step, DNL_VADDPS, true);
    case DNL_LANE_SUB: return dnl_lower_binary(l, step, DNL_VSUBPS, false);
    case DNL_LANE_MUL: return dnl_lower_binary(l, step, DNL_VMULPS, true);
    case DNL_LANE_DIV: return dnl_lower_binary(l, step, DNL_VDIVPS, false);
    case DNL_LANE_MIN: return dnl_lower_binary(l, step, DNL_VMINPS, false);
    case DNL_LANE_MAX: return dnl_lower_binary(l, step, DNL_VMAXPS, false);
    case DNL_LANE_FMA:
    case DNL_LANE_FNMA: return dnl_lower_fma(l, step);
    case DNL_LANE_SQRT: return dnl_lower_unary(l, step, DNL_VSQRTPS, DNL_NO_IMMEDIATE);
    case DNL_LANE_ROUND:
        return dnl_lower_unary(l, step, DNL_VROUNDPS, DNL_NEAREST_EVEN | DNL_QUIETLY);
    case DNL_LANE_SELECT: return dnl_lower_select(l, step);
    case DNL_LANE_AND: return dnl_lower_binary(l, step, DNL_VANDPS, true);
    case DNL_LANE_OR: return dnl_lower_binary(l, step, DNL_VORPS, true);
    case DNL_LANE_XOR: return dnl_lower_binary(l, step, DNL_VXORPS, true);
    case DNL_LANE_IADD: return dnl_lower_binary(l, step, DNL_VPADDD, true);
    case DNL_LANE_ISUB: return dnl_lower_binary(l, step, DNL_VPSUBD, false);
    case DNL_LANE_IMUL: return dnl_lower_binary(l, step, DNL_VPMULLD, true);
    case DNL_LANE_IMIN: return dnl_lower_binary(l, step, DNL_VPMINSD, true);
    case DNL_LANE_IMAX: return dnl_lower_binary(l, step, DNL_VPMAXSD, true);
    case DNL_LANE_SHL: return dnl_lower_unary(l, step, DNL_VPSLLD, (int)step->imm);
    case DNL_LANE_SHR: return dnl_lower_unary(l, step, DNL_VPSRLD, (int)step->imm);
    case DNL_LANE_SAR: return dnl_lower_unary(l, step, DNL_VPSRAD, (int)step->imm);
    case DNL_LANE_TO_INT: return dnl_lower_unary(l, step, DNL_VCVTTPS2DQ, DNL_NO_IMMEDIATE);
    case DNL_LANE_TO_FLOAT: return dnl_lower_unary(l, step, DNL_VCVTDQ2PS, DNL_NO_IMMEDIATE);
    case DNL_LANE_FROM_F16: return dnl_lower_from_f16(l, step->in[0]);
    case DNL_LANE_TO_F16: return dnl_lower_to_f16(l, step->in[0]);
    }
    return 0;
}

/* Whether a lazy value is the same in every spot. */
static bool dnl_is_uniform(const dnl_lowering *l, dnl_value v, int count)
{
    const dnl_step *step = &l->program->steps[v];
    const dnl_layout *layout = &l->g->desc->layout[step->slot];
    for (int i = 0; step->op == DNL_LANE_LOAD && i < count; i++)
        if ((layout->row && l->spots[i].row != l->spots[0].row) ||
            l->spots[i].count > l->spots[0].count ||
            (layout->col && l->spots[i].vector != l->spots[0].vector))
            return false;
    return true;
}

static void dnl_lower_step_everywhere(dnl_lowering *l, const dnl_step *step, int count)
{
    uint32_t fetched = 0;
    l->spot = 0;
    for (int i = 0, spare = l->spare; i < 4 && step->in[i] != DNL_NO_VALUE && count > 1; i++) {
        dnl_value v = step->in[i];
        if (spare > 0 && dnl_stays_in_memory(l, v) && dnl_is_uniform(l, v, count)) {
            memset(l->reg[v], dnl_fetch(l, v), DNL_MAX_SPOTS);
            fetched |= 1U << l->reg[v][0];
            l->shared_inputs |= 1U << i;
            spare--;
        }
    }
    for (; l->spot < count; l->spot++) {
        int reg = dnl_lower_step(l, step); /* a store may take the next spot too */
        l->reg[l->step][l->spot] = (uint8_t)reg;
        dnl_free_spent(l);
    }
    l->g->free |= fetched;
    l->shared_inputs = 0;
}

/* Runs the program on up to DNL_MAX_SPOTS vectors. `aimed` says which slots DNL_LOADS and
 * DNL_STORES point into, or -1. */
DNL_COLD static void dnl_lower_program(dnl_lowering *l, dnl_spot *spots, int count, int aimed[2])
{
    l->spare = dnl_free_count(l->g) - DNL_STEP_REGISTERS - count * (l->live - l->has_input);
    l->shared_inputs = 0;
    l->spots = spots;
    l->count = count;
    l->spent = 0;
    for (l->step = 0; l->step < l->program->count; l->step++) {
        const dnl_step *step = &l->program->steps[l->step];
        bool store = step->op == DNL_LANE_STORE;
        if ((store || step->op == DNL_LANE_LOAD) && aimed[store] != step->slot) {
            dnl_emit_address(l->g, store ? DNL_STORES : DNL_LOADS, step->slot);
            aimed[store] = step->slot;
        }
        if (!dnl_is_lazy(l, l->step))
            dnl_lower_step_everywhere(l, step, count);
    }
    for (int i = 0; i < count; i++)
        spots[i].reg = l->reg[l->program->count - 1][i];
}

#endif
