/* Under a kernel that is large beside the image, many of the products are with padding. Along a
 * trimmed axis, those are left out:
 *
 *     src        . . a b c d . .
 *     output 0   . . x x x           with five taps, and two zeros on each side,
 *     output 1     . x x x x         6 of the 20 products are with padding
 *     output 2       x x x x .
 *     output 3         x x x . .
 *
 * Along an axis where a kernel call makes one output, it takes only that output's taps. Along the
 * outermost one where it makes several, it is repeated for each tap, with only that tap's outputs.
 * So there can be one trimmed axis of each kind.
 *
 * Zero times infinity is NaN, so nothing is left out unless all the weights are finite. */
#ifndef DNL_OPS_CONV_TRIM_H
#define DNL_OPS_CONV_TRIM_H

#include "patch.h"

enum { DNL_MOST_TRIMMED_TAPS = 32, DNL_MOST_TRIMMED_OUTPUTS = 4096 };

/* Of `count` outputs from `start`, those for which a tap is inside src. */
static inline dnl_reach dnl_outputs_of_tap(const dnl_axis *axis, int64_t tap, int64_t start,
                                           int64_t count)
{
    return dnl_reach_of(axis, true, tap, axis->in, start, count);
}

static inline dnl_reach dnl_taps_of_output(const dnl_axis *axis, int64_t output)
{
    dnl_axis exchanged = *axis;
    exchanged.stride = axis->dilation;
    exchanged.dilation = axis->stride;
    return dnl_outputs_of_tap(&exchanged, output, 0, axis->taps);
}

/* The share of the products that trimming an axis would keep. */
DNL_COLD static double dnl_share_kept(const dnl_axis *axis)
{
    if (axis->taps == 1 || axis->taps > DNL_MOST_TRIMMED_TAPS ||
        axis->out > DNL_MOST_TRIMMED_OUTPUTS)
        return 1;
    int64_t kept = 0;
    for (int64_t tap = 0; tap < axis->taps; tap++) {
        dnl_reach outputs = dnl_outputs_of_tap(axis, tap, 0, axis->out);
        kept += outputs.end - outputs.first;
    }
    return (double)kept / (double)(axis->taps * axis->out);
}

#endif
