/* The loops of a stage, before their order is chosen: for each dimension its size, and the bytes
 * that every slot moves along it. Transposes, broadcasts and batches are all just strides here. */
#ifndef DNL_OPS_SPACE_H
#define DNL_OPS_SPACE_H

#include "op.h"

typedef struct dnl_dim {
    int64_t size;
    int64_t dynamic; /* if not 0, its size in a run is this times the batch */
    bool reduced;    /* a product sums along it */
    int64_t stride[DNL_MAX_SLOTS];
} dnl_dim;

typedef struct dnl_space {
    int rank;
    dnl_dim dim[DNL_MAX_RANK + 4]; /* a grouped convolution in three dimensions has ten loops */
} dnl_space;

DNL_COLD static dnl_dim *dnl_add_dim(dnl_space *space, int64_t size, bool reduced)
{
    dnl_dim *dim = &space->dim[space->rank++];
    DNL_CLEAR(*dim);
    dim->size = size;
    dim->reduced = reduced;
    return dim;
}

/* A dimension along which only the source and the destination move. */
DNL_COLD static dnl_dim dnl_copy_dim(int64_t size, int64_t from, int64_t to)
{
    dnl_dim dim;
    DNL_CLEAR(dim);
    dim.size = size;
    dim.stride[DNL_SLOT_A] = from;
    dim.stride[DNL_SLOT_DST] = to;
    return dim;
}

/* Gives a slot the strides of a tensor, broadcast over the space's first `rank` dimensions. */
DNL_COLD static void dnl_attach(dnl_space *space, int rank, int slot, const dnl_tensor *tensor)
{
    for (int i = 0; i < rank; i++)
        space->dim[i].stride[slot] = dnl_byte_stride(tensor, i + tensor->rank - rank);
}

/* One dimension for each of an output's. */
static void dnl_start_space(dnl_space *space, const dnl_tensor *dst)
{
    space->rank = 0;
    for (int i = 0; i < dst->rank; i++)
        dnl_add_dim(space, dst->shape[i], false);
    dnl_attach(space, dst->rank, DNL_SLOT_DST, dst);
}

/* Takes a dimension out. An index of -1 gives one of size 1, and changes nothing. */
DNL_COLD static dnl_dim dnl_remove_dim(dnl_space *space, int index)
{
    dnl_dim dim;
    if (index < 0) {
        DNL_CLEAR(dim);
        dim.size = 1;
        return dim;
    }
    dim = space->dim[index];
    space->rank--;
    memmove(&space->dim[index], &space->dim[index + 1], (size_t)(space->rank - index) * sizeof dim);
    return dim;
}

/* Whether, in every slot, a step along `outer` is a whole walk along `inner`. */
DNL_COLD static bool dnl_continues(const dnl_dim *outer, const dnl_dim *inner)
{
    for (int slot = 0; slot < DNL_MAX_SLOTS; slot++)
        if (outer->stride[slot] != inner->stride[slot] * inner->size)
            return false;
    return outer->reduced == inner->reduced && !inner->dynamic;
}

/* Leaves as few dimensions as will do. Returns false if there is nothing to write. */
DNL_COLD static bool dnl_simplify(dnl_space *space)
{
    for (int i = space->rank - 1; i >= 0; i--) {
        if (space->dim[i].size == 0 && !space->dim[i].reduced)
            return false;
        if (space->dim[i].size == 1)
            dnl_remove_dim(space, i);
    }
    for (int pair = 0; pair < space->rank * space->rank; pair++) {
        int index = pair / space->rank;
        dnl_dim *outer = &space->dim[index], *inner = &space->dim[pair % space->rank];
        if (outer != inner && dnl_continues(outer, inner)) {
            inner->dynamic = outer->dynamic * inner->size;
            inner->size *= outer->size;
            dnl_remove_dim(space, index);
            pair = -1;
        }
    }
    return true;
}

static inline int64_t dnl_size_in_run(const dnl_dim *dim, const dnl_frame *frame)
{
    return dim->dynamic && frame ? dim->dynamic * frame->batch : dim->size;
}

/* The points in a space: in one run, or at most if `frame` is null. */
static inline int64_t dnl_points(const dnl_space *space, const dnl_frame *frame)
{
    int64_t points = 1;
    for (int i = 0; i < space->rank; i++)
        points *= dnl_size_in_run(&space->dim[i], frame);
    return points;
}

/* Takes the next digit off a mixed-radix number. Most bases are 1, and need no division. */
static inline int64_t dnl_next_digit(int64_t *number, int64_t base)
{
    int64_t digit = *number;
    if (base == 1)
        return 0;
    *number = digit < base ? 0 : digit / base;
    return digit - *number * base;
}

static inline void dnl_move_along(char **slots, int count, const dnl_dim *dim, int64_t steps)
{
    for (int slot = 0; steps && slot < count; slot++)
        if (dim->stride[slot])
            slots[slot] += steps * dim->stride[slot];
}

/* Moves the first `count` slots to the space's given point, counted with the last dimension
 * fastest. */
static inline void dnl_move_to_point(char **slots, int count, const dnl_space *space, int64_t point,
                                     const dnl_frame *frame)
{
    for (int i = space->rank - 1; i >= 0 && point; i--) {
        const dnl_dim *dim = &space->dim[i];
        int64_t index = dnl_next_digit(&point, dnl_size_in_run(dim, frame));
        for (int slot = 0; slot < count; slot++)
            if (dim->stride[slot])
                slots[slot] += index * dim->stride[slot];
    }
}

static inline void dnl_route_slots(char **slots, const dnl_route *route, const dnl_frame *frame)
{
    char *const *operands = frame->call.slot;
    for (int slot = DNL_SLOT_FREE; slot < route->slots; slot++)
        slots[slot] = operands[slot];
    slots[DNL_SLOT_A] = operands[route->a];
    slots[DNL_SLOT_B] = operands[route->b];
    slots[DNL_SLOT_PARTIAL] = NULL;
    slots[DNL_SLOT_DST] = operands[route->dst];
}

/* Starts a kernel's description, with `rows` and `cols` as the dimensions of its tile. */
DNL_COLD static void dnl_describe_kernel(dnl_kernel_desc *desc, dnl_method method,
                                         const dnl_dim *rows, const dnl_dim *cols,
                                         const dnl_program *program)
{
    DNL_CLEAR(*desc);
    desc->method = method;
    desc->rows = rows->size;
    desc->cols = cols->size;
    desc->program = program;
    for (int slot = 0; slot < DNL_MAX_SLOTS; slot++) {
        desc->layout[slot].row = rows->stride[slot];
        desc->layout[slot].col = cols->stride[slot];
    }
}

#endif
