/* An op while it is being created: the state that an operation's recipe adds its operands and
 * stages to. */
#ifndef DNL_OPS_SETUP_H
#define DNL_OPS_SETUP_H

#include "space.h"

typedef struct dnl_operand {
    dnl_tensor tensor; /* as the user gave it, with explicit strides */
    dnl_tensor held;   /* as the epilogue finds it: a constant's copy is dense */
    bool output;
    bool elementwise; /* each output element needs only the matching element of this */
    bool read_again;  /* by a later stage, once dst has been written */
} dnl_operand;

typedef struct dnl_setup {
    dnl_op *op;
    dnl_backend *backend;
    const dnl_options *options;
    int workers;
    dnl_error *error;
    dnl_arena temporary;
    dnl_stage **last_stage;
    int64_t stage_scratch; /* the most that a running stage needs */
    dnl_operand operands[DNL_MAX_SLOTS];
    dnl_step steps[DNL_MAX_STEPS]; /* room for the program being built */
} dnl_setup;

/* Checks a descriptor and builds its op. It need not look for failed allocations. */
typedef bool dnl_recipe(dnl_setup *s, const void *desc);

#define DNL_REFUSE(s, ...) dnl_fail((s)->error, DNL_INVALID, __VA_ARGS__)

/* ---- Memory and stages ----------------------------------------------------------------------- */

DNL_COLD static void *dnl_keep(dnl_setup *s, size_t bytes)
{
    return dnl_arena_take(&s->op->arena, (int64_t)bytes);
}

static char *dnl_keep_buffer(dnl_setup *s, int64_t bytes)
{
    return dnl_take_buffer(&s->op->arena, bytes);
}

DNL_COLD static void dnl_add_stage(dnl_setup *s, void (*run)(const void *, const dnl_frame *),
                                   const void *plan, int constant, int64_t scratch_bytes)
{
    dnl_stage *stage = (dnl_stage *)dnl_keep(s, sizeof *stage);
    if (!stage)
        return;
    stage->run = run;
    stage->plan = plan;
    stage->constant = constant;
    if (constant == DNL_NO_SLOT)
        s->stage_scratch = dnl_max(s->stage_scratch, scratch_bytes);
    else if (scratch_bytes > 0)
        stage->scratch = dnl_keep_buffer(s, scratch_bytes);
    *s->last_stage = stage;
    s->last_stage = &stage->next;
}

static void dnl_run_single_call(const void *plan, const dnl_frame *frame)
{
    const dnl_single_call *single = (const dnl_single_call *)plan;
    dnl_call call;
    dnl_route_slots(call.slot, &single->route, frame);
    call.rows = single->rows + single->dynamic_rows * frame->batch;
    dnl_call_kernel(single->kernel, &call);
}

DNL_COLD static void dnl_add_single_call(dnl_setup *s, const dnl_kernel *kernel, dnl_route route,
                                         const dnl_dim *rows)
{
    dnl_single_call single = {kernel, route, rows->dynamic ? 0 : rows->size, rows->dynamic};
    dnl_single_call *kept = (dnl_single_call *)dnl_keep(s, sizeof single);
    if (kept)
        *kept = single;
    dnl_add_stage(s, dnl_run_single_call, kept, route.constant, 0);
    if (route.dst == DNL_SLOT_DST)
        s->op->shortcut = single;
    else if (s->op->shortcut.kernel && route.constant == DNL_NO_SLOT && route.a != DNL_SLOT_DST &&
             route.b != DNL_SLOT_DST)
        s->op->sequel = single;
}

DNL_COLD static dnl_program dnl_new_program(dnl_setup *s)
{
    return dnl_program_in(s->steps, DNL_MAX_STEPS);
}

/* An epilogue that only stores the sums, as they are. */
DNL_COLD static dnl_program dnl_raw_store_program(dnl_setup *s, int slot)
{
    dnl_program program = dnl_new_program(s);
    dnl_lane_store(&program, dnl_place_of(slot, DNL_S32), dnl_lane_input(&program));
    return program;
}

/* For `total` columns in blocks of desc->cols, builds a whole block's kernel and the last's. */
DNL_COLD static void dnl_build_full_and_last(dnl_setup *s, const dnl_kernel_desc *desc,
                                             int64_t total, dnl_kernel kernels[2])
{
    dnl_kernel_desc last = *desc;
    last.cols = total % desc->cols;
    if (desc->rows > 0 && total >= desc->cols)
        s->backend->build(s->backend, desc, &kernels[0]);
    if (desc->rows > 0 && last.cols > 0)
        s->backend->build(s->backend, &last, &kernels[1]);
}

/* ---- Slots ----------------------------------------------------------------------------------- */

DNL_COLD static int dnl_add_slot(dnl_setup *s, dnl_origin origin, int field)
{
    dnl_binding *binding = &s->op->bindings[s->op->slots];
    binding->origin = origin;
    binding->field = field;
    DNL_CLEAR(s->operands[s->op->slots]);
    return s->op->slots++;
}

/* For a tensor that is left out: a run then refuses a pointer that would go unused. */
static void dnl_add_absent(dnl_setup *s, int field)
{
    dnl_add_slot(s, DNL_FROM_OP, field);
}

/* Gives a checked tensor a slot. If it is constant, a stage must give it memory and pack it. */
DNL_COLD static int dnl_add_tensor(dnl_setup *s, const dnl_tensor *tensor, int field)
{
    bool empty = dnl_elements(tensor) == 0;
    dnl_origin origin = empty ? DNL_FROM_EITHER : tensor->data ? DNL_FROM_OP : DNL_FROM_ARGS;
    int slot = dnl_add_slot(s, origin, field);
    s->operands[slot].tensor = s->operands[slot].held = dnl_explicit(*tensor);
    if (empty || tensor->data)
        s->op->bindings[slot].memory = (char *)s->op; /* never read, but never null */
    return slot;
}

/* A slot for what one stage hands to another. It is in scratch unless it comes from a constant. */
DNL_COLD static int dnl_add_intermediate(dnl_setup *s, int64_t bytes, bool constant)
{
    dnl_op *op = s->op;
    int slot = dnl_add_slot(s, constant ? DNL_FROM_OP : DNL_FROM_SCRATCH, DNL_NO_FIELD);
    if (constant) {
        op->bindings[slot].memory = dnl_keep_buffer(s, bytes);
    } else {
        op->bindings[slot].scratch_offset = op->operand_scratch;
        op->operand_scratch += dnl_round_up(bytes, DNL_CACHE_LINE);
    }
    return slot;
}

static inline bool dnl_is_constant(const dnl_setup *s, int slot)
{
    return slot >= DNL_SLOT_FREE && s->op->bindings[slot].origin == DNL_FROM_OP &&
           s->operands[slot].tensor.data;
}

#endif
