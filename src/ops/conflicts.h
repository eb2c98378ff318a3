/* Which of an op's tensors must not overlap. Creation lists the pairs, so that a run needs only one
 * subtraction and one comparison for each. */
#ifndef DNL_OPS_CONFLICTS_H
#define DNL_OPS_CONFLICTS_H

#include "overlap.h"
#include "setup.h"

DNL_COLD static bool dnl_same_layout(const dnl_tensor *a, const dnl_tensor *b)
{
    for (int i = 1; i <= DNL_MAX_RANK; i++)
        if (dnl_byte_stride(a, a->rank - i) != dnl_byte_stride(b, b->rank - i))
            return false;
    return dnl_type_size(a->type) == dnl_type_size(b->type);
}

/* Tensors with gaps may interleave, so those are only known to meet if they start at one address.
 * Of a dynamic op's, only the part that every run uses is known to be there. */
DNL_COLD static dnl_conflict dnl_conflict_between(const dnl_setup *s, int output, int other)
{
    dnl_frame least;
    least.batch = least.length = 1;
    dnl_tensor parts[] = {dnl_part_in_use(s->op, &least, &s->operands[output].tensor),
                          dnl_part_in_use(s->op, &least, &s->operands[other].tensor)};
    const dnl_tensor *a = &parts[0], *b = &parts[1];
    dnl_extent in_a = dnl_extent_of(a), in_b = dnl_extent_of(b);
    bool read_first = s->operands[other].elementwise && !s->operands[other].read_again;
    dnl_conflict conflict = {
        output, other,
        read_first && dnl_same_layout(&s->operands[output].tensor, &s->operands[other].tensor), 0,
        1};
    if (in_a.bytes > 0 && in_b.bytes > 0 &&
        in_a.bytes == dnl_elements(a) * dnl_type_size(a->type) &&
        in_b.bytes == dnl_elements(b) * dnl_type_size(b->type)) {
        conflict.before = (uintptr_t)(in_b.start + in_b.bytes - in_a.start - 1);
        conflict.span = (uintptr_t)(in_a.bytes + in_b.bytes - 1);
    }
    return conflict;
}

DNL_COLD static void dnl_list_conflicts(dnl_setup *s)
{
    dnl_op *op = s->op;
    int outputs = 0;
    for (int slot = DNL_SLOT_DST; slot < op->slots; slot++)
        outputs += s->operands[slot].output;
    op->conflicts =
        (dnl_conflict *)dnl_keep(s, (size_t)outputs * (size_t)op->slots * sizeof(dnl_conflict));

    for (int output = DNL_SLOT_DST; op->conflicts && output < op->slots; output++) {
        if (!s->operands[output].output || op->bindings[output].origin != DNL_FROM_ARGS)
            continue;
        for (int other = DNL_SLOT_DST; other < op->slots; other++)
            if (op->bindings[other].origin == DNL_FROM_ARGS &&
                (other > output || !s->operands[other].output))
                op->conflicts[op->conflict_count++] = dnl_conflict_between(s, output, other);
    }
}

/* Keeps what a run needs to check the caller's scratch or workspace against the tensors. */
DNL_COLD static void dnl_list_footprints(dnl_setup *s)
{
    dnl_op *op = s->op;
    op->footprints = (dnl_footprint *)dnl_keep(s, (size_t)op->slots * sizeof(dnl_footprint));
    for (int slot = DNL_SLOT_DST; op->footprints && slot < op->slots; slot++) {
        op->footprints[slot].tensor = s->operands[slot].tensor;
        op->footprints[slot].extent = dnl_extent_of(&s->operands[slot].tensor);
    }
}

#endif
