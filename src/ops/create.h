/* Creating an op: it starts the best back end, follows the operation's recipe on it, and packs the
 * constants. If generated code cannot be used, it starts again on a lesser one. */
#ifndef DNL_OPS_CREATE_H
#define DNL_OPS_CREATE_H

#include "../portable/backend.h"
#include "../x86/backend.h"
#include "conflicts.h"
#include "run.h"

static bool dnl_check_options(const dnl_options *options, dnl_error *error)
{
    const dnl_executor *executor = &options->executor;
    if (!DNL_CHECK_ENUM(options->max_isa, "options.max_isa", DNL_ISA_AMX, error) ||
        !DNL_CHECK_ENUM(options->math, "options.math", DNL_MATH_BF16, error))
        return false;
    if (executor->workers < 0 || (executor->workers > 1 && !executor->parallel_for))
        return dnl_fail(error, DNL_INVALID, "options.executor has %d workers and %s parallel_for",
                        executor->workers, executor->parallel_for ? "a" : "no");
    return dnl_check_allocator(&options->allocator, error);
}

static dnl_isa dnl_best_isa(const dnl_cpu *cpu, dnl_isa cap)
{
    dnl_isa isa = DNL_ISA_PORTABLE;
    if (DNL_JIT && cpu->features & DNL_CPU_AVX2)
        isa = cpu->features & DNL_CPU_AVX512 ? DNL_ISA_AVX512 : DNL_ISA_AVX2;
    if (isa == DNL_ISA_AVX512 && cpu->features & DNL_CPU_AMX)
        isa = DNL_ISA_AMX;
    return cap != DNL_ISA_BEST && cap < isa ? cap : isa;
}

DNL_COLD static dnl_op *dnl_new_op(const dnl_options *options, dnl_isa isa)
{
    dnl_arena arena = {options->allocator, NULL, false};
    dnl_op *op = (dnl_op *)dnl_arena_take(&arena, sizeof *op);
    if (!op)
        return NULL;
    op->arena = arena;
    op->slots = DNL_SLOT_DST;
    op->max_batch = op->max_length = DNL_NOT_DYNAMIC;
    op->executor = options->executor;
    op->info = dnl_inspect(NULL);
    op->info.isa = isa;
    return op;
}

DNL_COLD static void dnl_finish_op(dnl_setup *s)
{
    dnl_op *op = s->op;
    dnl_list_conflicts(s);
    op->scratch_bytes = op->operand_scratch + s->stage_scratch;
    if (op->scratch_bytes > 0) {
        op->info.scratch_bytes = (size_t)op->scratch_bytes + DNL_CACHE_LINE - 1;
        if (!s->options->caller_scratch)
            op->scratch = dnl_keep_buffer(s, op->scratch_bytes);
    }
    if (op->scratch_bytes > 0 || op->info.workspace_bytes > 0)
        dnl_list_footprints(s);
    op->info.dst = s->operands[DNL_SLOT_DST].tensor;
    op->info.dst_bytes = (size_t)dnl_extent_of(&op->info.dst).bytes;

    int running = 0;
    for (const dnl_stage *stage = op->stages; stage; stage = stage->next)
        running += stage->constant == DNL_NO_SLOT;
    if (running > 1 + (op->sequel.kernel && op->scratch_bytes == 0))
        op->shortcut.kernel = NULL;
}

/* Follows the recipe on the op's back end. `unusable` is set if generated code cannot be used. */
static bool dnl_follow_recipe(dnl_setup *s, dnl_recipe *recipe, const void *desc,
                              const char **unusable)
{
    dnl_op *op = s->op;
    dnl_backend portable;
    DNL_CLEAR(portable);
    dnl_portable_backend(&portable, dnl_host_cpu(), &op->arena);
    s->backend = &portable;
#if DNL_JIT
    dnl_x86_backend x86;
    dnl_x86_start(&x86, op->info.isa, portable.cpu, &op->arena, &s->temporary);
    if (op->info.isa != DNL_ISA_PORTABLE)
        s->backend = &x86.base;
#endif
    bool valid = recipe(s, desc);
    s->backend = NULL;
    if (valid)
        dnl_finish_op(s);
    if (op->arena.failed || s->temporary.failed)
        return dnl_no_memory(s->error);
    *unusable = NULL;
#if DNL_JIT
    if (valid)
        *unusable = dnl_x86_finish(&x86, &op->pages, &op->info);
#endif
    return valid && !*unusable;
}

DNL_COLD static dnl_op *dnl_create_on(dnl_isa isa, dnl_recipe *recipe, const void *desc,
                                      const dnl_options *options, dnl_error *error,
                                      const char **unusable)
{
    dnl_op *op = dnl_new_op(options, isa);
    dnl_arena temporary = {options->allocator, NULL, false};
    dnl_setup *s = (dnl_setup *)dnl_arena_aligned(&temporary, sizeof *s, DNL_CACHE_LINE);
    bool built = false;
    if (op && s) {
        memset(s, 0, offsetof(dnl_setup, operands));
        s->op = op;
        s->options = options;
        s->workers = (int)dnl_min(dnl_max(options->executor.workers, 1), DNL_MAX_WORKERS);
        s->error = error;
        s->temporary = temporary;
        s->last_stage = &op->stages;
        built = dnl_follow_recipe(s, recipe, desc, unusable);
        for (int slot = DNL_SLOT_FREE; built && slot < op->slots; slot++)
            if (dnl_is_constant(s, slot))
                dnl_pack_constant(op, slot, s->operands[slot].tensor.data);
        temporary = s->temporary;
    } else {
        dnl_no_memory(error);
    }
    dnl_arena_free(temporary);
    if (!built)
        dnl_destroy(op);
    return built ? op : NULL;
}

/* `options` are the descriptor's, or null if it is null. */
DNL_COLD static dnl_op *dnl_create(const char *name, dnl_recipe *recipe, const void *desc,
                                   const dnl_options *options, dnl_error *error)
{
    dnl_error cause;
    dnl_succeed(&cause);
    dnl_op *op = NULL;
    const char *fallback = NULL;
    if (!options) {
        dnl_fail(&cause, DNL_INVALID, "the descriptor is null");
    } else if (dnl_check_options(options, &cause)) {
        dnl_isa isa = dnl_best_isa(dnl_host_cpu(), options->max_isa);
        for (;; isa = isa == DNL_ISA_AMX ? DNL_ISA_AVX512 : DNL_ISA_PORTABLE) {
            const char *unusable = NULL;
            op = dnl_create_on(isa, recipe, desc, options, &cause, &unusable);
            if (!unusable)
                break;
            fallback = unusable;
        }
    }
    if (!op) {
        dnl_fail(error, cause.status, "%s: %.370s", name, cause.message);
        return NULL;
    }
    op->name = name;
    if (fallback) /* otherwise a part of the op may have given a reason */
        op->fallback = fallback;
    dnl_succeed(error);
    return op;
}

#endif
