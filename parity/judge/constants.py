"""Every threshold that a verdict or a diagnosis depends on, each with its reason."""

# The verdict

K = 4.0
"""A tensor passes if gap ≤ K · floor. docs/verdict.md has the study that fixes it."""
NARROW_EPS = 1e-4
"""A compute dtype whose eps is larger than this has 16 bits."""
MUST_SEE, MUST_SEE_IN_16_BITS = 0.1, 1.0
"""A check that would miss a relative error of this size is inconclusive."""
WORSE_FORMULA = 32.0
"""In floors of 32 bits or more. The same maths by another formula may round this much worse, while
a cast to 16 bits rounds thousands of times worse."""
SUM_IN_TURN = 1 / 4
"""n terms added in turn typically err by √n times this, in eps and in the max norm."""
EQUAL_TERMS = 1 / 16
"""The roundings of m equal terms add up rather than cancel, to about m times this, in eps."""
LONE_NUMBER = 2.0
"""An inner product needs this much more room than a norm does, which averages its luck."""

# Entries at their own scale

UNEVEN = 64
"""A tensor is judged entry by entry too if its largest entry is this many times its typical one."""
MASK_SPREAD, MASK_LEVELS = 8, 3
"""Masks are within this factor of the largest entry, and may come in so many far-apart sizes."""
SMALL_SLICE, SHORTEST_SLICE = 8, 4
"""A row or column has its own scale if all of it is this many times below the typical entry. A
shorter one may be that small by chance."""
ENTRY_MARGIN = 2.0
"""A few entries may decide a relative norm, so its floor averages less luck than the others do."""
SAMPLED_ENTRIES = 1 << 16

# Nudged runs

DRAWS, DRAWS_IF_FEW, FEW_ENTRIES = 3, 9, 8
"""For a model. Three draws are enough where every norm averages over many entries."""
FUNCTION_DRAWS, FUNCTION_DRAWS_IF_FEW, FUNCTION_FEW_ENTRIES = 8, 16, 64
"""A function is cheap to call, and often returns lone numbers. The odds that such a number's
rounding exceeds K times the largest draw are about 1e-2 for 3 draws, 2e-4 for 8 and 1e-6 for 16."""
UNSTEADY = 64
"""In eps. Two calls on the same inputs may differ by this much through threads alone."""
TYPICAL_ENTRY = 2.0
"""Rounding may well move any one entry by this many times the root mean square."""

# True zeros

SIGNAL = 2.0
"""A tensor that is over this many times its floor is more than rounding."""
ZERO_IN_TWIN = 1e-6
"""Of the floor. A true zero shrinks in float64 as eps does, by 2e-9."""
VANISHED = 1e-13
"""Of the largest gradient. One that has merely faded with depth is far above this in float64."""
TINY = 16
"""In eps of its neighbours: without a twin, how large a true zero's rounding may be."""

# Ties

TIE_REACHES = (64, 64, 64, 32, 16, 16, 8, 8)
"""In eps, for each try. Where samples keep landing on ties, only the nearer are looked for."""
LAST_TIE_REACHES = (4, 4, 4, 4)
"""Inputs that can only move together always have some value near a tie, and get more tries."""
ONE_SIDED = 0.5
"""Opposite nudges of a smooth value cancel. It jumps if this share of their effect is left."""
LEAST_JUMP = 64
"""In eps of the largest entry. Anything smaller is rounding."""
ALL_NOISE = 1e-2
"""Rounding is one-sided too. A tensor is taken for noise if most entries bend by this share."""
OFF_THE_TIE = 1e-3
"""How far a user's own inputs are moved off a tie."""

# The float64 twin

TWIN_NUDGES = (1e-10, 1e-7)
"""float32 rounds the first away, so only in float64 do both move the outputs in proportion."""
IN_PROPORTION = 1e-2
TWIN_SLOPE_NOISE = 1e-4
"""In floors per eps: what float64's own rounding does to the slope of the smaller nudge."""
TWIN_FLOORS = 16
"""A twin that is further off than this many floors may be computing something else."""
OTHER_DRAWS = 1e-3
"""Other random numbers change a tensor by at least this share."""

# Running a failure again in float64

SUSPECT = 1.25
"""In floors. Where a rerun is dear, only a gap above this earns a second look."""
STEPS_CONFIRMED = 2
REAL_GAP = 1e-4
"""Of the tensor, or of an entry's scale. In float64 a larger gap counts, whatever the floor."""
SHOWS_AS_WRITTEN = 0.5
"""Widening the code's casts may itself part the sides, as where one asks `finfo` for an epsilon. So
a gap counts only if this share of it is there with the casts too, which seldom shrink a fault."""
ROUNDS_ALIKE = 2.0
"""Two sides that are each as far from the true value as the reference is are at most this many
times that apart. A larger gap may be a fault that only the job's dtype has."""
CONSTANTS = 16
"""In float32 floors: what constants that stay in float32 may do to a float64 run."""
FINE_NUDGE, FINE_CHANGE = 5e-5, 0.02
"""A real gap changes by less than this share under such a nudge, while a cast swallows the nudge or
rounds it anew."""
COARSE_NUDGE, COARSE_CHANGE = 2**-8, 0.5
"""This one makes even 16 bits round anew, which changes a gap of rounding by 1.4 times its size."""
EXACT_NUDGE, EXACT_CHANGE = 2**-11, 0.2
"""In place of that where no cast is left. It crosses fewer ties, and still changes a rounding to 16
bits that the code writes out by about its own size."""
COARSE_NUDGES_IF_FEW, FEW_IN_GAP = 4, 16
"""A gap in fewer entries comes back by chance about one time in five."""
MOST_STEPS_RERUN = 10
"""Both sides run free, and in time even float64 drifts apart."""
SHRUNK = 0.05
"""A gap that falls to this share depends on precision."""
STAYS_IN_FLOAT32 = 64
"""In float32 eps: the rounding of a part that ignores the dtype policy."""

# Scripts in float64

SAME_FORWARD, SAME_BACKWARD = 1e-6, 1e-5
"""The relative gaps that count as other maths, up to the loss and after it. Right runs agree to
about 1e-15, but a constant or some data may have been through float32 on one side only."""
ZERO_IN_FLOAT64, ZERO_UPDATE = 1e-11, 1e-7
"""Of its like, below which a tensor is only rounding. Adam magnifies that 1e8 times."""
LEAST_OWN_SCALE = 1e-9
"""Of a tensor's largest entry. A smaller row may be all rounding, so it has no own scale."""
WIDENING_SHOWS = 4.0
"""A gap in float64 that is this many times both the gap and the floor of the run as written was
made by the widening, as where `x.float()` has become a copy."""
DRAWS_BESIDE_TWIN = 0.5
"""In 16 bits a nudged run is several times further from the truth than the reference is. Where
that is known, such a run counts at this share."""

# Scripts as they are written

SCRIPT_STEPS, MOST_SCRIPT_STEPS = 2, 8
"""By default: at least, and while some weight has yet to get a gradient and move."""
MOST_INFERENCES = 64
"""Passes of a script with no optimizer. Each layer's output in each of them is kept and judged."""
SAME_DISTRIBUTION = 6.5
"""In standard errors. Two samples of one distribution are further apart about once in 1e9."""
BY_CHANCE = 1e-9
"""A whole slice of a tensor that is drawn twice is the same more seldom than this."""
NEAR_LAYOUT = 0.05
"""A layout that is only a guess is taken if the gap is under this share. It is then judged."""
NEAR_LIMIT = 8 * K
"""In floors. A gap within this earns more draws, in case the first few were all small."""
TIE_COSINE = 0.98
"""A tie moves a few samples' part in a tensor, and leaves its direction nearly as it was."""
TIE_REACH = 16
"""In eps."""
NEAR_ZERO = 1e-4
"""Of a tensor's largest entry. Rounding in float32 carries no larger one across zero."""
SHRUNK_GRADIENT = 0.999
"""A gradient that reaches the optimizer with less than this share of its norm may be clipped."""
DAMPING, DAMPED = 2.0**-30, 1e-2
"""The first multiplies the loss so that nothing is clipped, and changes no digit of a gradient. It
has worked if the gradients fall below the second share of what they were."""
LEAST_LOSS = 1e-2
"""In telling whether two runs are the same, a smaller loss is judged at this scale."""
SAME_SETTING = 4
"""In float32 eps: a setting of the optimizer may have been through float32 on one side."""
SAME_WEIGHTS = 0.5
"""In eps. Weights after equal updates differ by less than this in the 2-norm."""

# The starting point

JITTER = 0.1
"""Added to a weight whose entries are all equal, since a zero bias or a unit gain hides faults."""
STEP_SHARE = 0.02
"""SGD's rate moves the weights by this share: well clear of their rounding, and still stable."""
LOSS_SHARE = 0.5
"""But no further than would take this share off the loss, if that were linear."""
UPDATE_ERROR, MOST_RATE_RAISE = 0.05, 8
"""The rate is raised, up to so many times, until such an error in every update would show."""
FALLBACK_RATE = 0.125
TARGET_SCALES = (1.0, 8.0, 64.0, 512.0, 4096.0)
"""Drawn targets grow until the optimizer clips, if it has a limit."""
MOST_POISONED = 16
"""Weights whose shards are set to NaN in turn. Each costs a forward pass."""

# Diagnosis

EXPLAINS = 0.25
"""A form accounts for a gap only if it leaves less than this share of it."""
NEXT_TO_NOTHING = 1e-3
"""Of the gap. What a form leaves must be rounding, or this small."""
NEAR_SIZE = 0.02
"""A factor this close to a number of ranks is taken for it."""
FAR_ABOVE_LIMIT = 4
"""Which entries are wrong is said only of a gap that is this far over the limit."""
FEW_WRONG, FEW_WRONG_SHARE = 8, 0.05
"""So few wrong entries are counted."""
SORTED_BY_CHANCE = 0.2
"""Sorting n values shrinks any gap about √n times. A claim of order must be well inside that."""
MICRO_BATCHES = (2, 4)
MOST_SLICES_MATCHED = 512
PURE_FACTOR = 1e-2
"""A gradient is the reference times a factor if it leaves this share of the gap unexplained."""
HEAT_MAPS, HEAT_MAP_BLOCKS = 3, 48

SAME_FACTOR = 0.05
"""Two factors are one if they differ by this share of their distance from 1."""
NEARLY_ALL_TENSORS = 0.85
"""A fault in every gradient or update may stay under the limit in the smallest of them."""
SLIGHTLY_OFF = 1e-3
"""One less the cosine, so an error of about 4%. A wrong cut, offset or mask leaves far more."""
