/* Running, updating, inspecting and destroying an op. */
#ifndef DNL_OPS_RUN_H
#define DNL_OPS_RUN_H

#include "overlap.h"

static inline char *dnl_field(const dnl_args *args, int field)
{
    char *address = NULL;
    if (!DNL_RARELY((size_t)field >= sizeof *args))
        memcpy(&address, (const char *)args + field, sizeof address);
    else if (field != DNL_NO_FIELD && args->rnn)
        memcpy(&address, (const char *)args->rnn + ((size_t)field - sizeof *args), sizeof address);
    return address;
}

static inline bool dnl_conflict_occurs(const dnl_conflict *c, uintptr_t distance)
{
    return DNL_RARELY(distance + c->before < c->span) && !(distance == 0 && c->may_coincide);
}

/* A bit for each scale and zero point that `args` has. */
static unsigned dnl_quantization_given(const dnl_args *args)
{
    return (args->src_scale ? 1u : 0) | (args->src_zero_point ? 2u : 0) |
           (args->weights_scale ? 4u : 0) | (args->weights_zero_point ? 8u : 0) |
           (args->dst_scale ? 16u : 0) | (args->dst_zero_point ? 32u : 0);
}

/* Whether it has one that the descriptor left out. Most runs have none, and pay for one branch. */
static inline bool dnl_has_undeclared(const dnl_op *op, const dnl_args *args)
{
    uintptr_t any = (uintptr_t)args->src_scale | (uintptr_t)args->src_zero_point |
                    (uintptr_t)args->weights_scale | (uintptr_t)args->weights_zero_point |
                    (uintptr_t)args->dst_scale | (uintptr_t)args->dst_zero_point;
    return DNL_RARELY(any) && dnl_quantization_given(args) & op->undeclared;
}

/* Fills in the address of every operand, and checks them all before anything is written. */
DNL_ALWAYS_INLINE dnl_status dnl_bind(const dnl_op *op, const dnl_args *args, char **slots)
{
    if (dnl_has_undeclared(op, args))
        return DNL_UNEXPECTED_POINTER;
    for (int slot = DNL_SLOT_DST; slot < op->slots; slot++) {
        const dnl_binding *binding = &op->bindings[slot];
        char *address = dnl_field(args, binding->field);
        if (binding->origin == DNL_FROM_ARGS) {
            if (DNL_RARELY(!address) && !binding->optional)
                return DNL_MISSING_POINTER;
        } else {
            if (DNL_RARELY(address) && binding->origin == DNL_FROM_OP)
                return DNL_UNEXPECTED_POINTER;
            address = binding->memory;
        }
        slots[slot] = address;
    }
    for (int i = 0; i < op->conflict_count; i++) {
        const dnl_conflict *c = &op->conflicts[i];
        uintptr_t distance = (uintptr_t)slots[c->other] - (uintptr_t)slots[c->output];
        if (dnl_conflict_occurs(c, distance) && slots[c->output] && slots[c->other])
            return DNL_ALIASED;
    }
    return DNL_OK;
}

static dnl_status dnl_run_stages(dnl_op *op, const dnl_args *args, dnl_frame *frame)
{
    dnl_status status = op->admit ? op->admit(op, args, frame) : DNL_OK;
    if (status != DNL_OK)
        return status;
    bool own_scratch = op->scratch_bytes > 0 && !args->scratch;
    frame->scratch = NULL;
    if (op->scratch_bytes > 0) {
        if (own_scratch ? !op->scratch : args->scratch_bytes < op->info.scratch_bytes)
            return DNL_SMALL_SCRATCH;
        if (!own_scratch && dnl_meets_a_tensor(op, frame, args->scratch, op->info.scratch_bytes,
                                               DNL_FIELD(scratch)))
            return DNL_ALIASED;
        if (own_scratch && !dnl_try_hold(&op->busy))
            return DNL_BUSY;
        char *scratch = own_scratch ? op->scratch : dnl_align(args->scratch, DNL_CACHE_LINE);
        for (int slot = DNL_SLOT_FREE; op->operand_scratch && slot < op->slots; slot++)
            if (op->bindings[slot].origin == DNL_FROM_SCRATCH)
                frame->call.slot[slot] = scratch + op->bindings[slot].scratch_offset;
        frame->scratch = scratch + op->operand_scratch;
    }

    frame->executor = &op->executor;
    for (const dnl_stage *stage = op->stages; stage; stage = stage->next)
        if (stage->constant == DNL_NO_SLOT)
            stage->run(stage->plan, frame);
    if (own_scratch)
        dnl_let_go(&op->busy);
    return DNL_OK;
}

/* This leaves the slots where they are: a copy's wide loads would wait for their narrow stores. */
static inline void dnl_take_shortcut(const dnl_single_call *single, int64_t batch, dnl_call *call)
{
    call->rows = single->rows + single->dynamic_rows * batch;
    call->slot[DNL_SLOT_A] = call->slot[single->route.a];
    call->slot[DNL_SLOT_B] = call->slot[single->route.b];
    dnl_call_kernel(single->kernel, call);
}

static inline dnl_status dnl_execute(dnl_op *op, const dnl_args *args, int64_t batch,
                                     int64_t length)
{
    dnl_frame frame;
    dnl_status status = dnl_bind(op, args, frame.call.slot);
    if (status != DNL_OK)
        return status;

    if (!op->shortcut.kernel) {
        frame.batch = batch;
        frame.length = length;
        return dnl_run_stages(op, args, &frame);
    }
    dnl_take_shortcut(&op->shortcut, batch, &frame.call);
    if (op->sequel.kernel) {
        frame.call.slot[DNL_SLOT_DST] = frame.call.slot[op->sequel.route.dst];
        dnl_take_shortcut(&op->sequel, batch, &frame.call);
    }
    return DNL_OK;
}

DNNL_LITE_API dnl_status dnl_run(dnl_op *op, const dnl_args *args)
{
    if (!op || !args)
        return DNL_MISSING_POINTER;
    if (op->brgemm)
        return dnl_brgemm_strided(op, args, 1, 0, 0);
    return op->max_batch == DNL_NOT_DYNAMIC ? dnl_execute(op, args, 1, 1) : DNL_INVALID;
}

DNNL_LITE_API dnl_status dnl_run_sized(dnl_op *op, const dnl_args *args, int64_t batch,
                                       int64_t length)
{
    if (!op || !args)
        return DNL_MISSING_POINTER;
    if (op->max_batch == DNL_NOT_DYNAMIC)
        return DNL_INVALID;
    bool has_length = op->max_length != DNL_NOT_DYNAMIC;
    if (batch < 0 || batch > op->max_batch ||
        (has_length && (length < 0 || length > op->max_length)))
        return DNL_BAD_SIZE;
    if (batch == 0 || (has_length && length < dnl_max(op->min_length, 1)))
        return DNL_OK;
    return dnl_execute(op, args, batch, length);
}

/* Runs the stages that pack one constant, on the calling thread. */
static void dnl_pack_constant(const dnl_op *op, int slot, const void *data)
{
    dnl_frame frame;
    DNL_CLEAR(frame);
    for (int i = 0; i < op->slots; i++)
        frame.call.slot[i] = op->bindings[i].memory;
    frame.call.slot[DNL_SLOT_NEW] = (char *)data;
    frame.batch = op->max_batch;
    frame.length = op->max_length;
    for (const dnl_stage *stage = op->stages; stage; stage = stage->next) {
        frame.scratch = stage->scratch;
        if (stage->constant == slot)
            stage->run(stage->plan, &frame);
    }
}

DNNL_LITE_API dnl_status dnl_update(dnl_op *op, const dnl_args *args)
{
    if (!op || !args)
        return DNL_MISSING_POINTER;
    if (dnl_has_undeclared(op, args))
        return DNL_UNEXPECTED_POINTER;
    for (int slot = DNL_SLOT_DST; slot < op->slots; slot++) {
        const dnl_binding *binding = &op->bindings[slot];
        bool takes_none = binding->origin == DNL_FROM_ARGS || !binding->memory;
        if (takes_none && dnl_field(args, binding->field))
            return DNL_UNEXPECTED_POINTER;
    }
    for (int slot = DNL_SLOT_FREE; slot < op->slots; slot++) {
        const char *data = dnl_field(args, op->bindings[slot].field);
        if (data)
            dnl_pack_constant(op, slot, data);
    }
    return DNL_OK;
}

DNNL_LITE_API void dnl_destroy(dnl_op *op)
{
    while (op) {
        dnl_op *part = op->part;
        dnl_pages_destroy(&op->pages);
        dnl_arena_free(op->arena);
        op = part;
    }
}

DNNL_LITE_API dnl_info dnl_inspect(const dnl_op *op)
{
    dnl_info none;
    DNL_CLEAR(none);
    none.algorithm = "none";
    return op ? op->info : none;
}

DNNL_LITE_API const char *dnl_isa_name(dnl_isa isa)
{
    static const char *const names[] = {"best", "portable", "avx2", "avx512", "amx"};
    return (unsigned)isa < (unsigned)DNL_COUNT(names) ? names[isa] : "unknown";
}

DNNL_LITE_API const char *dnl_describe(const dnl_op *op, char *text, size_t capacity)
{
    if (!text || capacity == 0)
        return text;
    if (!op) {
        snprintf(text, capacity, "no op");
        return text;
    }
    const dnl_info *info = &op->info;
    snprintf(text, capacity,
             "%s: %s %s, tile %dx%d, block %lldx%lldx%lld, splits %d, tasks %lld%s%s", op->name,
             dnl_isa_name(info->isa), info->algorithm, info->mr, info->nr, (long long)info->mc,
             (long long)info->nc, (long long)info->kc, info->splits, (long long)info->tasks,
             op->fallback ? ", because " : "", op->fallback ? op->fallback : "");
    return text;
}

#endif
