"""The statistical constants of the diagnosis: every threshold that a cause or a finding depends on.

A GAIN, LOSS or COST is a fraction of the baseline error. A Z is a number of standard errors.
Elsewhere are the thresholds that a request sets (`Thresholds`), the confidence levels
(`evaluation.statistics`), the search's margins (`search`), and hyperparameters and resource limits.
"""

# The decision
MIN_ROWS_TO_DECIDE = 30  # independent rows, both for training and for scoring
MIN_ROWS_TO_BLAME_DATA = 80  # with fewer independent rows, finding no signal is uninformative
MIN_ERRORS_TO_BLAME_DATA = 40  # scored rows on which the baseline errs
MIN_INDEPENDENT_ERRORS_TO_BLAME_DATA = 5  # the same, among the independent training rows
OWN_ERROR_DIVISOR = 3  # losing a third of the machine's own error is a fault too,
MIN_LOSS_DIVISOR = 2  # provided that it is at least half of `modelLoss`
NO_SIGNAL_BOUND_RATIO = 2  # `data` needs the gain's upper bound below this times `dataGain`
SIGNAL_BOUND_RATIO = 0.4  # `healthy` needs the gain's lower bound above this times `dataGain`,
LOSS_BOUND_MARGIN = 0.15  # and the loss's upper bound below `modelLoss` plus this
MIN_ROW_MULTIPLIER, MAX_ROW_MULTIPLIER = 2.0, 10  # beyond 10x the rows, the scores would change
MIN_TARGET_GAP = 0.005  # the smallest shortfall from a target that `rowsNeeded` tries to resolve
MIN_ROWS_NEEDED = 300  # requested when no row can be held out

# The evidence and the summary
MIN_TWINS = 5  # seeds against which the user's predictions are compared
MAX_REPAIR_DEPTH = 3  # how many repairs may be applied on top of each other
HISTORY_GAIN = 0.05  # history inputs must beat realigned labels by this to reject a label shift
LIVE_MIN_ADVANTAGE = 0.01  # the final score above a fixed aim for a live machine to be useful
LIVE_MIN_WINDOW = 100  # rows in the moving average that finds when it becomes useful
NOTABLE_GAIN, NEGLIGIBLE_LOSS = 0.05, 0.005  # what the summary mentions, and what it rounds to none
MAX_EVIDENCE_ROWS = 50  # row numbers that a finding lists

# The metric and the reference models
RARE_CLASS_RATIO, COMMON_CLASS_RATIO = 0.5, 2.5  # imbalance: class frequency over the uniform one
METRIC_SWITCH_GAIN = 0.1  # the extra gain for which `auto` prefers another metric to accuracy
SOLVED_GAIN = 0.98  # the slow learners are skipped above this
BOOSTING_MIN_GAIN = 0.05  # boosting needs this much signal,
BOOSTING_MIN_GAIN_OVER_TREE = 0.03  # of which a single tree misses this much

# Fixes
CLEAR_GAIN = 0.05  # a clear advantage: over the fix, of a weighted machine, or of a twin
SUFFICIENT_CHANGE_SHARE = 0.8  # a change matters if it alone gives this share of the fix's gain,
CHANGE_EFFECT_DIVISOR = 3  # or else if it has a third of the largest change's effect

# label-leak, dominant-input
LEAK_GAIN = 0.98  # a legitimate input leaves more: odor leaves 3% in the UCI mushroom data
CONTINUOUS_LEAK_GAIN = 0.995  # the same for continuous labels
DOMINANT_GAIN = 0.7  # one input carries most of the signal
LEAK_MIN_BASELINE_ERRORS = 15  # with fewer, an input can predict them by chance
LEAK_MIN_SCORED_ROWS = 100  # with fewer, the training rows are tested instead
LEAK_MIN_ROWS_PER_CATEGORY, LEAK_MIN_ROWS_PER_BIN = 20, 3  # so that a lookup table can't overfit
LEAK_MAX_IMPURITY = 0.02  # the fraction of rows that may deviate from a variable's bit patterns
LEAK_MIN_COARSE_GAIN = 0.5  # from quantile bins; a finer pattern is more likely real signal

# serial-dependence, repeated-rows
RANDOM_SPLIT_GAIN = 0.1  # a random split that overstates the score by this is a warning
REPEATS_MIN_DISTINCT = 100  # fewer distinct inputs are a truth table, which is fair to memorise
REPEATS_MIN_FRACTION = 0.2  # of the rows are duplicates
REPEATS_INPUT_SPACE_DIVISOR = 8  # inputs that fill an eighth of their space will keep repeating
REPEATS_MIN_GAIN = 0.08  # with duplicates across folds,
REPEATS_GAIN_DIVISOR = 3  # of which at most a third remains without them

# drift, eval-drift, label-shift
DRIFT_MIN_ROWS = 100  # on each side
DRIFT_MIN_FREQUENCY_CHANGE, DRIFT_FREQUENCY_Z = 0.15, 5.0  # of a bit or a label
DRIFT_MIN_LOSS, DRIFT_LOSS_Z = 0.2, 4.0  # the Z allows for the choice of the change point
DRIFT_SEGMENT_Z = 2  # for the gain within one segment
DRIFT_TRAIN_FRACTION = 0.3  # of the rows, at one end
DRIFT_MIN_SEGMENT_FRACTION, DRIFT_MIN_SEGMENT_ROWS = 0.04, 30  # on each side of a change point
DRIFT_N_BLOCKS = 10  # for the batch-means variance of a frequency
SHIFT_MIN_ROWS = 100  # to look for a shift at all
SHIFT_MIN_GAIN = 0.15  # from realigning the labels
SHIFT_MAX_SIDELOBE = 0.93  # the z-score two rows from the peak, relative to the peak

# label-noise, conflicting-labels
NOISE_CONFIDENT_FRACTION = 0.25  # the rows with the most confident predictions are examined
NOISE_MIN_GAIN = 0.1  # without signal, confidence means nothing
NOISE_MIN_RATE, NOISE_MIN_ERRORS = 0.01, 5  # among the confident rows
NOISE_MIN_RATE_RATIO = 0.8  # their error rate, relative to that of all rows
NOISE_MAX_FLOOR_RATIO = 1.5  # their error rate, relative to the error that the data leaves
NOISE_NEAR_MISS_RATIO = 0.85  # errors this much smaller than random ones are near misses
NOISE_MAX_EXTRA_CORRELATION = 0.1  # the errors' autocorrelation beyond that of the inputs
CONFLICT_MIN_COST = 0.1  # makes conflicting labels a warning
CONFLICT_RELIABLE_FRACTION = 0.9  # with fewer repeated rows, the ceiling is called optimistic

# constant-inputs, redundant-inputs, broken-one-hot, lossy-encoding
BITS_MIN_ROWS = 30  # with fewer, bits are constant or equal by chance
RARE_BIT_MAX_ROWS, RARE_BIT_ROW_DIVISOR = 3, 200  # a rare bit differs in 3 rows, or in 1 of 200
MIN_RARE_BITS, CONSTANT_BITS_PER_RARE_BIT = 3, 10  # with so many rare bits, constants are expected
ONE_HOT_MIN_FRACTION = 0.85  # of the rows set exactly one bit of a block
ONE_HOT_MAX_BIT_FREQUENCY = ONE_HOT_MIN_FRACTION - 0.05  # a nearly constant bit would pass alone
LOSSY_COLUMN_DIVISOR = 5  # name the columns with a fifth of the top column's split gain

# The machine and its training
IMPLEMENTATION_LOSS = 0.2  # a deficit to a twin, or to another layout, that suggests a bug
FAULT_MAX_DISTANCE_RATIO = 0.4  # a faulty twin's distance, relative to that of a correct twin
SATURATED_FRACTION = 0.9  # of the class sums reach T or -T
WASTE_INFO_FRACTION, WASTE_WARNING_FRACTION = 0.25, 0.5  # of the non-empty clauses
OVERFIT_GAIN = 0.15  # of the training score over the held-out score's upper bound
CURVE_MIN_LOSS = 0.03  # with less left to learn, more rows can't help
SLICE_MIN_ROWS, SLICE_MIN_TEST_ROWS = 20, 100  # in a weak slice, and in all
SLICE_ERROR_RATIO, SLICE_ERROR_EXCESS = 1.5, 0.05  # its error, against the overall error
