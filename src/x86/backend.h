/* The x86 back end: collects an op's kernels in one buffer, and then makes it executable. */
#ifndef DNL_X86_BACKEND_H
#define DNL_X86_BACKEND_H

#include "../platform/pages.h"
#include "amx_tiling.h"

/* A kernel that waits for the address of its code. */
typedef struct dnl_entry {
    struct dnl_entry *next;
    dnl_kernel *kernel;
    dnl_label start;
} dnl_entry;

typedef struct dnl_x86_backend {
    dnl_backend base;
    dnl_x86 x;
    dnl_convention convention;
    dnl_entry *entries;
    bool uses_tiles;
} dnl_x86_backend;

static bool dnl_x86_tile(const dnl_backend *base, const dnl_product *product, dnl_tile *tile)
{
    if (product->method != DNL_METHOD_TILES)
        return dnl_choose_vector_tile(base, product, tile);
    return base->isa == DNL_ISA_AMX && dnl_choose_amx_tile(base, product, tile);
}

static dnl_label dnl_x86_emit(dnl_x86_backend *self, const dnl_kernel_desc *desc)
{
    if (desc->method != DNL_METHOD_TILES)
        return dnl_emit_kernel(&self->x, desc, self->convention);
    if (desc->k == 0) { /* with nothing to multiply, only the epilogue is left */
        dnl_kernel_desc map = *desc;
        map.method = DNL_METHOD_MAP;
        return dnl_emit_kernel(&self->x, &map, self->convention);
    }
    self->uses_tiles = true;
    return dnl_emit_amx_kernel(&self->x, desc, self->convention);
}

DNL_COLD static void dnl_x86_build(dnl_backend *base, const dnl_kernel_desc *desc,
                                   dnl_kernel *kernel)
{
    dnl_x86_backend *self = (dnl_x86_backend *)base;
    dnl_entry *entry = (dnl_entry *)dnl_arena_take(self->x.arena, sizeof *entry);
    base->arena->failed |= desc->program->overflow;
    if (!entry || desc->program->overflow)
        return;
    entry->next = self->entries;
    entry->kernel = kernel;
    DNL_MARK_KERNEL(self, desc);
    entry->start = dnl_x86_emit(self, desc);
    self->entries = entry;
}

/* `isa` is AVX2 or higher. The buffer comes from `temporary`, and is needed until the finish. */
static void dnl_x86_start(dnl_x86_backend *self, dnl_isa isa, const dnl_cpu *cpu, dnl_arena *arena,
                          dnl_arena *temporary)
{
    DNL_CLEAR(*self);
    self->base.isa = isa;
    self->base.lanes = isa == DNL_ISA_AVX2 ? 8 : 16;
    self->base.live_values = dnl_vector_registers(&self->base) - DNL_STEP_REGISTERS;
    self->base.rounds_bf16 = isa != DNL_ISA_AVX2 && cpu->features & DNL_CPU_AVX512_BF16;
    self->base.near_stride = isa == DNL_ISA_AVX2 ? 0 : DNL_WIDEST_COMB;
    self->base.woven_rows = dnl_most_woven_rows(self->base.lanes);
    self->base.cpu = cpu;
    self->base.arena = arena;
    self->base.tile = dnl_x86_tile;
    self->base.build = dnl_x86_build;
    self->x.arena = temporary;
    self->x.width = 4 * self->base.lanes;
#ifdef _WIN32
    self->convention = DNL_WIN64;
#endif
}

/* Maps the code, and points each kernel at its own. Returns null, or why that cannot be done. */
DNL_COLD static const char *dnl_x86_finish(dnl_x86_backend *self, dnl_pages *pages, dnl_info *info)
{
    dnl_x86 *x = &self->x;
    if (self->base.isa == DNL_ISA_AMX && !self->uses_tiles)
        info->isa = DNL_ISA_AVX512;
    if (!self->entries)
        return NULL;
    if (x->error)
        return x->error;
    /* Keeps the code aligned, with readable bytes before it, where sanitizers look for a tag. */
    int before = (int)dnl_round_up(dnl_max(x->constants, 1), DNL_CACHE_LINE);
    memset(x->origin - before, 0, (size_t)(before - x->constants));
    if (!dnl_pages_create(pages, x->origin - before, (size_t)before + (size_t)x->size))
        return "the system refused executable memory";
    if (self->uses_tiles && !dnl_request_amx())
        return "the system refused permission to use AMX";

    const char *code = (const char *)pages->start + before;
    for (const dnl_entry *entry = self->entries; entry; entry = entry->next) {
        const char *start = code + entry->start;
        memcpy(&entry->kernel->run, &start, sizeof start);
    }
    DNL_MARK_FINISHED(self);
    info->code = code;
    info->code_bytes = (size_t)x->size;
    return NULL;
}

#endif
