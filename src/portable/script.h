/* A script: a lane program with a place found for each value, ready for the interpreter.
 *
 * A register holds one value for a whole block of elements, row after row. Where an operand in
 * memory lies in whole chunks, a step may read or write it there, and the load or store then has
 * nothing to copy. */
#ifndef DNL_PORTABLE_SCRIPT_H
#define DNL_PORTABLE_SCRIPT_H

#include "../kernel/kernel.h"
#include "arithmetic.h"

enum {
    DNL_BLOCK_LANES = 256,
    DNL_BLOCK_REGISTERS = 13 /* 12 live values, and a result that may overlap none of them */
};

/* Values are found from a few bases. A load that may skip its copy has its register's own. */
enum {
    DNL_BASE_REGISTERS,
    DNL_BASE_CONSTANTS,
    DNL_BASE_LOADED,
    DNL_BASES = DNL_BASE_LOADED + DNL_BLOCK_REGISTERS
};

/* Where a value is: so many lanes from one of those. */
typedef struct dnl_home {
    uint32_t base, lane;
} dnl_home;

/* A step, with its values found. */
typedef struct dnl_order {
    dnl_lane_op op;      /* DNL_LANE_CONSTANT copies one into a register */
    dnl_home out, in[4]; /* a store takes its value from `out` */
    int64_t imm;
    bool may_skip; /* its own copy, or that of the store after it: see dnl_may_skip */
    /* Loads and stores. */
    int slot, size;
    bool is_signed;
    dnl_layout layout;
} dnl_order;

/* A program, ready to interpret. */
typedef struct dnl_script {
    dnl_order *orders; /* and after them one of zeros, whose op is DNL_LANE_INPUT */
    int count;
    uint32_t *constants; /* a chunk for each; the first is zero */
    int constant_count;
    int lanes;
    bool avx2;
    bool pads;     /* some store must write its padding */
    bool uncommon; /* some step is not a common one */
    bool skips;    /* some load or store may skip its copy */
} dnl_script;

/* ---- Writing one ----------------------------------------------------------------------------- */

typedef struct dnl_script_writer {
    dnl_script *script;
    const dnl_kernel_desc *desc;
    int16_t last_use[DNL_MAX_STEPS];
    dnl_home home[DNL_MAX_STEPS];
    int busy_until[DNL_BLOCK_REGISTERS]; /* the last step that needs each register */
    bool failed;
} dnl_script_writer;

static const dnl_home dnl_input_home = {DNL_BASE_REGISTERS, 0};
static const dnl_home dnl_zero_home = {DNL_BASE_CONSTANTS, 0};

DNL_COLD static dnl_home dnl_script_constant(dnl_script *script, uint32_t bits)
{
    int index = 0;
    while (index < script->constant_count && script->constants[index * DNL_CHUNK] != bits)
        index++;
    if (index == script->constant_count) {
        for (int i = 0; i < DNL_CHUNK; i++)
            script->constants[index * DNL_CHUNK + i] = bits;
        script->constant_count++;
    }
    dnl_home home = {DNL_BASE_CONSTANTS, (uint32_t)(index * DNL_CHUNK)};
    return home;
}

/* The lowest register that is free at `step`, so that short programs touch little of the stack. */
DNL_COLD static dnl_home dnl_script_register(dnl_script_writer *w, int step)
{
    for (int i = 0; i < DNL_BLOCK_REGISTERS; i++) {
        if (w->busy_until[i] < step) {
            dnl_home home = {DNL_BASE_REGISTERS, (uint32_t)(i * DNL_BLOCK_LANES)};
            w->busy_until[i] = w->last_use[step];
            return home;
        }
    }
    w->failed = true;
    return dnl_input_home;
}

static dnl_order *dnl_script_order(dnl_script *script, dnl_lane_op op, dnl_home out)
{
    dnl_order *order = &script->orders[script->count++];
    script->uncommon |= op != DNL_LANE_LOAD && op != DNL_LANE_STORE && !dnl_is_common_step(op);
    order->op = op;
    order->out = out;
    return order;
}

/* A store may skip its copy if the step before it makes the value, and nothing else wants that. A
 * load may if no store can change the memory while the value is wanted. */
DNL_COLD static bool dnl_may_skip(const dnl_script_writer *w, int index)
{
    const dnl_step *steps = w->desc->program->steps, *step = &steps[index];
    if (dnl_type_size((dnl_type)step->type) != 4 || w->desc->layout[step->slot].col != 4)
        return false;
    if (step->op == DNL_LANE_STORE)
        return step->in[0] == index - 1 && w->last_use[index - 1] == index &&
               steps[index - 1].op > DNL_LANE_STORE;
    for (int i = index; i <= w->last_use[index]; i++) {
        bool apart = step->slot <= DNL_SLOT_B && steps[i].slot > DNL_SLOT_B;
        if (steps[i].op == DNL_LANE_STORE && (steps[i].in[0] == index || !apart))
            return false;
    }
    return true;
}

DNL_COLD static void dnl_script_access(dnl_script_writer *w, dnl_lane_op op, dnl_home home,
                                       dnl_place place, bool may_skip)
{
    dnl_order *order = dnl_script_order(w->script, op, home);
    order->imm = place.offset;
    order->slot = place.slot;
    order->size = dnl_type_size(place.type);
    order->is_signed = place.type == DNL_S8 || place.type == DNL_S16;
    order->layout = w->desc->layout[place.slot];
    order->may_skip = may_skip;
    w->script->skips |= may_skip;
    if (op == DNL_LANE_STORE && order->layout.padded)
        w->script->pads = true;
}

DNL_COLD static void dnl_script_step(dnl_script_writer *w, int index)
{
    const dnl_step *step = &w->desc->program->steps[index];
    dnl_lane_op op = (dnl_lane_op)step->op;
    dnl_place place = {step->slot, (dnl_type)step->type, step->imm};
    dnl_home *home = &w->home[index];

    if (op == DNL_LANE_INPUT) {
        *home = w->desc->method == DNL_METHOD_MAP ? dnl_zero_home : dnl_input_home;
    } else if (op == DNL_LANE_CONSTANT) {
        *home = dnl_script_constant(w->script, (uint32_t)step->imm);
    } else if (op == DNL_LANE_STORE) {
        dnl_home value = w->home[step->in[0]];
        *home = value.base == DNL_BASE_CONSTANTS ? dnl_script_register(w, index) : value;
        if (value.base == DNL_BASE_CONSTANTS)
            dnl_script_order(w->script, DNL_LANE_CONSTANT, *home)->in[0] = value;
        bool may_skip = dnl_may_skip(w, index);
        if (may_skip)
            w->script->orders[w->script->count - 1].may_skip = true;
        dnl_script_access(w, op, *home, place, may_skip);
    } else if (op == DNL_LANE_LOAD) {
        *home = dnl_script_register(w, index);
        bool may_skip = dnl_may_skip(w, index);
        dnl_script_access(w, op, *home, place, may_skip);
        if (may_skip) {
            home->base = DNL_BASE_LOADED + home->lane / DNL_BLOCK_LANES;
            home->lane = 0;
        }
    } else {
        *home = dnl_script_register(w, index);
        dnl_order *order = dnl_script_order(w->script, op, *home);
        order->imm = step->imm;
        for (int i = 0; i < 4 && step->in[i] != DNL_NO_VALUE; i++)
            order->in[i] = w->home[step->in[i]];
        if (op == DNL_LANE_SHL) /* AVX2 takes the count as b */
            order->in[1] = dnl_script_constant(w->script, (uint32_t)step->imm);
    }
}

/* Fills in `script`, whose `lanes` and `avx2` are set and whose other fields are zero. */
DNL_COLD static void dnl_write_script(dnl_script *script, const dnl_kernel_desc *desc,
                                      dnl_arena *arena)
{
    const dnl_program *program = desc->program;
    if (program->overflow) {
        arena->failed = true;
        return;
    }
    dnl_script_writer w;
    w.script = script;
    w.desc = desc;
    w.failed = false;
    dnl_program_last_uses(program, w.last_use);
    for (int i = 0; i < DNL_BLOCK_REGISTERS; i++)
        w.busy_until[i] = -1;

    /* Beside the steps' own, there may be a transposition, and there are the end and zero. */
    int64_t orders = 2, constants = 1;
    for (int i = 0; i < program->count; i++) {
        int op = program->steps[i].op;
        constants += op == DNL_LANE_CONSTANT || op == DNL_LANE_SHL;
        orders += op == DNL_LANE_STORE ? 2 : op != DNL_LANE_CONSTANT;
        if (op == DNL_LANE_INPUT && desc->method != DNL_METHOD_MAP)
            w.busy_until[0] = (int)dnl_max(w.busy_until[0], w.last_use[i]);
    }
    script->orders = (dnl_order *)dnl_arena_take(arena, orders * (int64_t)sizeof(dnl_order));
    script->constants = (uint32_t *)dnl_arena_take(arena, constants * DNL_CHUNK * 4);
    if (!script->orders || !script->constants)
        return;
    script->constant_count = 1;

    /* A load takes any strides, so a transposition is only a load that comes first. */
    if (desc->method == DNL_METHOD_TRANSPOSE) {
        dnl_script_access(&w, DNL_LANE_LOAD, dnl_input_home,
                          dnl_place_of(DNL_SLOT_A, desc->format.a), false);
        script->orders[0].layout.row = script->orders[0].size;
        script->orders[0].layout.padded = false;
    }
    for (int i = 0; i < program->count; i++)
        dnl_script_step(&w, i);
    if (w.failed)
        arena->failed = true;
}

#endif
