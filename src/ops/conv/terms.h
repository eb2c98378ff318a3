/* A convolution's sum as a BRGEMM: which of its four loops (channels, and the taps along each axis)
 * become the kernel's k, and the list of terms that the rest make. The weights are packed in the
 * same order, so each term's are the next run of them. */
#ifndef DNL_OPS_CONV_TERMS_H
#define DNL_OPS_CONV_TERMS_H

#include "patch.h"

enum { DNL_INPUTS = DNL_AXES, DNL_SUMMED_LOOPS };
enum { DNL_MAX_TAPS = 1 << 22 }; /* each may be a term, which creation lists */

typedef struct dnl_terms {
    /* For each axis, and for the input channels: */
    int64_t size[DNL_SUMMED_LOOPS];   /* with any padding */
    int64_t patch[DNL_SUMMED_LOOPS];  /* bytes */
    int64_t packed[DNL_SUMMED_LOOPS]; /* steps along the packed weights' k */
    int order[DNL_SUMMED_LOOPS];      /* innermost first */
    int64_t k, k_stride, count;
} dnl_terms;

/* `inputs` is a group's channels with their padding. Loops that continue the innermost join its k,
 * unless that makes a term too long to be a block of the cache. */
DNL_COLD static dnl_terms dnl_order_terms(const dnl_conv_patch *patch, const dnl_conv_problem *p,
                                          int64_t inputs)
{
    enum { LONGEST_TERM = 1024 };
    dnl_terms t;
    for (int i = 0; i < DNL_SUMMED_LOOPS; i++) {
        t.size[i] = i == DNL_INPUTS ? inputs : p->axis[i].taps;
        t.patch[i] = i == DNL_INPUTS ? patch->channel : patch->tap[i];
    }
    /* With pixels in the lanes, the taps along a row read the same cache lines, so they
     * go first. */
    bool row_first = patch->planar && !patch->folded[DNL_X] && p->axis[DNL_X].taps >= 3 &&
                     p->axis[DNL_X].dilation < 16;
    int count = 0;
    if (row_first)
        t.order[count++] = DNL_X;
    t.order[count++] = DNL_INPUTS;
    for (int folded = 1; folded >= 0; folded--)
        for (int axis = DNL_X - row_first; axis >= 0; axis--)
            if (patch->folded[axis] == (folded == 1) && !patch->trimmed[axis])
                t.order[count++] = axis;
    for (int axis = 0; axis < DNL_AXES; axis++)
        if (patch->trimmed[axis])
            t.order[count++] = axis;

    int64_t steps = 1;
    bool continues = true;
    t.k = 1;
    t.k_stride = t.patch[t.order[0]];
    for (int i = 0; i < DNL_SUMMED_LOOPS; i++) {
        int loop = t.order[i];
        bool fits = i == 0 || (t.k * t.size[loop] <= LONGEST_TERM &&
                               (loop == DNL_INPUTS || !patch->trimmed[loop]));
        continues = continues && (t.size[loop] == 1 || (t.patch[loop] == t.k * t.k_stride && fits));
        t.k *= continues ? t.size[loop] : 1;
        t.packed[loop] = steps;
        steps *= t.size[loop];
    }
    t.count = t.k ? steps / t.k : 0;
    return t;
}

/* The offset in the patch of a given step along the packed weights' k. */
static int64_t dnl_patch_offset(const dnl_terms *t, int64_t step)
{
    int64_t offset = 0;
    for (int i = 0; i < DNL_SUMMED_LOOPS; i++)
        offset += dnl_next_digit(&step, t->size[t->order[i]]) * t->patch[t->order[i]];
    return offset;
}

/* Lists the terms as offsets. The patch is B if it is planar, and otherwise A. */
DNL_COLD static const dnl_pair *dnl_list_terms(dnl_setup *s, const dnl_terms *t, bool planar,
                                               int64_t weights_step)
{
    dnl_pair *pairs = (dnl_pair *)dnl_keep(s, (size_t)t->count * sizeof(dnl_pair));
    for (int64_t i = 0; pairs && i < t->count; i++) {
        const void *patch = (const void *)(uintptr_t)dnl_patch_offset(t, i * t->k);
        const void *weights = (const void *)(uintptr_t)(i * weights_step);
        pairs[i].a = planar ? weights : patch;
        pairs[i].b = planar ? patch : weights;
    }
    return pairs;
}

#endif
