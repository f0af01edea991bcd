## Runs a model from `tmdiag tune` as a gun: it predicts from raw inputs, and trains online.
##
## Copy this one file into your bot, and compile with `-d:release`. It needs only the standard
## library, and no service.
##
##   let gun = loadGun("model.json")
##   gun.newRound()
##   let wave = gun.aim({"distance": 412.0, "abs_lat_vel": 8.0})   # every tick; fire at `wave.aim`
##   gun.learn(wave, label = guessFactor, within = halfWidth)      # when that wave lands

import std/[bitops, deques, json, math, parseutils, random, sequtils, strutils]

const
  randomTableSize = 1 shl 16
  replayCapacity = 200_000 ## samples; when the buffer is full, a new one replaces a random one
  maxSampleWeight = 50.0
  maxAbsState = 32_000 ## so that a step of 1 cannot overflow int16

type
  # The members of these two enums are parsed from the model file.
  InputOp = enum column, earlier, change, difference, sum, ratio, projection
  NegativeSampling = enum all, one, sampled, focused

  EncodedInput = object
    ## A value derived from source columns, and the comparisons that turn it into bits.
    op: InputOp
    columns: seq[int]
    lag: int
    weights, thresholds, categories: seq[float]
    hasMissingBit: bool

  Wave* = object
    ## One tick's prediction. Keep it until its label is known.
    aim*: float ## the value of the predicted class, such as a guess factor
    class*: int
    literals: seq[uint64]

  TrainingSample = object
    literals: seq[uint64]
    class: int
    label, within, weight: float

  Feedback = enum typeIa, typeIb, typeII

  Machine = object
    nClasses, nClauses, nLiterals, nWords, nBlocks, maxIncludes: int
    isCoalesced, emptyFires, learnsWeights, allowsPolarityChange, clipsSums: bool
    negatives: NegativeSampling
    minSum, maxSum, negativeProbability: float
    minState, maxState, boostIncMask, boostDecMask: int16
    states: seq[int16] ## (banks, clauses, words * 64); a literal is included if its state is >= 0
    includeMasks: seq[uint64] ## (banks, clauses, words)
    clausesByLiteral: seq[uint64] ## (literals, blocks of 64 clauses): `includeMasks` transposed
    clauseLengths: seq[int] ## the number of included literals in each clause
    weights: seq[int] ## (classes, clauses)
    randomTable: seq[int16] ## -1 with probability 1/s, else 0. Feedback reads from a random offset
    falsified: seq[uint64] ## a bit for each clause that includes a false literal of the current row
    isTrue, isFalse: seq[int16] ## the current row's literals as masks; both are 0 in the padding

  Gun* = ref object
    sourceNames: seq[string]
    categoryNames: seq[seq[string]] ## for each source column
    inputs: seq[EncodedInput]
    history: Deque[seq[float]] ## this round's latest rows, the newest first
    machine: Machine
    classValues, labelRange: seq[float]
    regressionRange: seq[float] ## the labels at `minSum` and `maxSum`; empty for a classifier
    within: float
    replayCount: int
    hasHitTargets, isBalanced: bool
    replayBuffer: seq[TrainingSample]
    classCounts: seq[int]
    rng: Rand

# The machine.

{.push checks: off.} # so that the C compiler can vectorise the loops

proc updateIncludes(machine: var Machine, clause, word: int) =
  ## Recompute one word of `includeMasks` from the states, and update the tables derived from it.
  static: doAssert cpuEndian == littleEndian
  let wordIndex = clause * machine.nWords + word
  var (groups, mask) = (default(array[16, uint64]), 0'u64)
  copyMem(addr groups, addr machine.states[wordIndex * 64], sizeof(groups))
  for index, group in groups: # the multiplication gathers the sign bits of four states
    let signs = (not group) shr 15 and 0x0001_0001_0001_0001'u64
    mask = mask or ((signs * 0x0001_0002_0004_0008'u64) shr 48 shl (4 * index))
  var changedBits = mask xor machine.includeMasks[wordIndex]
  machine.clauseLengths[clause] += mask.countSetBits - machine.includeMasks[wordIndex].countSetBits
  machine.includeMasks[wordIndex] = mask
  while changedBits != 0:
    let literal = word * 64 + changedBits.countTrailingZeroBits
    machine.clausesByLiteral[literal * machine.nBlocks + clause shr 6].flipBit(clause and 63)
    changedBits = changedBits and (changedBits - 1)

proc evaluateClauses(machine: var Machine, literals: seq[uint64]) =
  ## Make `literals` the current row: set `isTrue`, `isFalse` and `falsified`.
  type Blocks = ptr UncheckedArray[uint64]
  let (falsified, nBlocks) = (cast[Blocks](addr machine.falsified[0]), machine.nBlocks)
  zeroMem(falsified, 8 * nBlocks)
  for literal in 0..<machine.nLiterals:
    machine.isTrue[literal] = -int16(literals[literal shr 6].testBit(literal and 63))
    machine.isFalse[literal] = not machine.isTrue[literal]
    if machine.isFalse[literal] != 0:
      let clauses = cast[Blocks](addr machine.clausesByLiteral[literal * nBlocks])
      for index in 0..<nBlocks: falsified[index] = falsified[index] or clauses[index]

proc findFirstClause(machine: Machine, class: int): int {.inline.} =
  if machine.isCoalesced: 0 else: class * machine.nClauses

proc isFiring(machine: Machine, clause: int): bool {.inline.} =
  not machine.falsified[clause shr 6].testBit(clause and 63)

proc computeClassSum(machine: Machine, class: int, emptyFires: bool): int =
  let (firstClause, minLength) = (machine.findFirstClause(class), 1 - ord(emptyFires))
  for index in 0..<machine.nClauses:
    let clause = firstClause + index
    let output = ord(machine.isFiring(clause)) and ord(machine.clauseLengths[clause] >= minLength)
    result += output * machine.weights[class * machine.nClauses + index]

proc applyFeedback(machine: var Machine, clause, tableOffset: int, feedback: static Feedback) =
  type Lanes = ptr array[64, int16]
  let (minState, maxState) = (machine.minState, machine.maxState)
  let (boostInc, boostDec) = (machine.boostIncMask, machine.boostDecMask)
  for word in 0..<machine.nWords:
    let states = cast[Lanes](addr machine.states[(clause * machine.nWords + word) * 64])
    let draws {.used.} = cast[Lanes](addr machine.randomTable[tableOffset + word * 64])
    let isTrue {.used.} = cast[Lanes](addr machine.isTrue[word * 64])
    let isFalse {.used.} = cast[Lanes](addr machine.isFalse[word * 64])
    var changedBits = 0'i16
    for lane in 0..63:
      let step: int16 =
        when feedback == typeIb: draws[lane]
        elif feedback == typeII: isFalse[lane] and int16(states[lane] < 0)
        else: (isTrue[lane] and ((draws[lane] and not boostInc) + 1)) or
              (isFalse[lane] and (draws[lane] or boostDec))
      let newState = min(maxState, max(minState, states[lane] + step))
      changedBits = changedBits or (newState xor states[lane])
      states[lane] = newState
    if changedBits < 0: machine.updateIncludes(clause, word) # a sign bit changed

proc trainClass(machine: var Machine, class: int, error: float, rng: var Rand) =
  ## Give each clause feedback with probability `abs(error)`, to move the class sum by its sign.
  let (direction, threshold) = (error.sgn, uint64(abs(error) * 2.0 ^ 32))
  for index in 0..<machine.nClauses:
    let draw = rng.next
    if draw shr 32 >= threshold: continue
    let (clause, offset) = (machine.findFirstClause(class) + index, int(draw mod randomTableSize))
    let weight = addr machine.weights[class * machine.nClauses + index]
    let isTypeI = (weight[] >= 0) == (direction > 0)
    let isFull =
      isTypeI and machine.maxIncludes > 0 and machine.clauseLengths[clause] >= machine.maxIncludes
    if machine.isFiring(clause) and not isFull:
      if isTypeI: machine.applyFeedback(clause, offset, typeIa)
      else: machine.applyFeedback(clause, offset, typeII)
      if machine.learnsWeights and weight[] != -direction: weight[] += direction
      elif machine.learnsWeights and machine.allowsPolarityChange: weight[] = direction # skips 0
    elif isTypeI:
      machine.applyFeedback(clause, offset, typeIb)

{.pop.}

proc trainSample(machine: var Machine, sample: TrainingSample, targets: seq[float], rng: var Rand) =
  ## `targets` are the class sums to train towards, scaled from 0 (`minSum`) to 1 (`maxSum`).
  var negativeClass = if machine.nClasses > 1: rng.rand(machine.nClasses - 2) else: -1
  negativeClass += ord(negativeClass >= sample.class)
  machine.evaluateClauses(sample.literals)
  let (minSum, maxSum) = (machine.minSum, machine.maxSum)
  var errors = newSeq[float](machine.nClasses)
  for class, target in targets:
    let isSkipped = machine.negatives == one and class != negativeClass or
                    machine.negatives == sampled and rng.rand(1.0) >= machine.negativeProbability
    if target == 1 or machine.nClasses == 1 or not isSkipped:
      let classSum = machine.computeClassSum(class, emptyFires = true).float.clamp(minSum, maxSum)
      errors[class] = target - (classSum - minSum) / (maxSum - minSum)
  if machine.negatives == focused and machine.nClasses > 1:
    # Keep one negative class, drawn with probability proportional to its error.
    var remainder = rng.rand(1.0) * errors.mapIt(max(0.0, -it)).sum
    for error in errors.mitems:
      if error < 0:
        let isChosen = remainder >= 0 and remainder < -error
        remainder += error
        if not isChosen: error = 0
  for class, error in errors:
    if error != 0: machine.trainClass(class, error, rng)

proc toFloats(node: JsonNode): seq[float] = node.getElems.mapIt(it.getFloat)

proc flattenInts(node: JsonNode): seq[int] =
  for item in node.getElems:
    if item.kind == JArray: result.add item.flattenInts else: result.add item.getInt

proc extractStates(text: var string): seq[int32] =
  ## Parse the states and remove them from a model's JSON. Millions of `JsonNode`s would take
  ## seconds and gigabytes.
  let keyOffset = max(text.rfind("\"states\":"), text.rfind("\"teams\":"))
  let start = text.find('[', max(0, keyOffset))
  if keyOffset < 0 or start < 0: return
  var (offset, depth, state) = (start + 1, 1, 0)
  while depth > 0 and offset < text.len:
    depth += ord(text[offset] == '[') - ord(text[offset] == ']')
    let digitCount = text.parseInt(state, offset)
    if digitCount > 0: result.add state.int32
    offset += max(1, digitCount)
  text = text[0..start] & text[offset - 1..^1]

proc initMachine(node: JsonNode, savedStates: seq[int32], isFresh: bool, rng: var Rand): Machine =
  ## Build the model file's `machine`. With `isFresh`, its saved states and weights are ignored.
  let (kind, nStates) = (node["kind"].getStr, node["nStates"].getInt)
  let task = node{"task"}.getStr("multiclass")
  if kind notin ["classic", "weighted"] or task notin ["multiclass", "regression"] or
      node{"patchDim"}.getElems.len > 0 or not node{"negatedLiterals"}.getBool(true):
    raise newException(ValueError, "a gun needs a classic or weighted machine with negated " &
                                   "literals, no patchDim, and the task multiclass or regression")
  let isClassic = kind == "classic"
  let (minState, boundary, maxState) =
    if isClassic: (-nStates, 1, nStates) else: (0, nStates div 2, nStates - 1)
  let hasNegativeClauses = node{"negativeClauses"}.getBool(true) and task != "regression"
  let (nClasses, nClauses) = (node["nClasses"].getInt, node["nClauses"].getInt)
  let nLiterals = 2 * node["nBits"].getInt
  result = Machine(
    nClasses: nClasses, nClauses: nClauses, nLiterals: nLiterals, nWords: (nLiterals + 63) div 64,
    maxIncludes: node{"maxIncludes"}.getInt,
    isCoalesced: node{"coalesced"}.getBool, emptyFires: node["emptyClause"].getInt == 1,
    learnsWeights: node{"learnWeights"}.getBool, clipsSums: node{"clipSums"}.getBool,
    allowsPolarityChange: node{"allowPolarityChange"}.getBool and hasNegativeClauses,
    negatives: parseEnum[NegativeSampling](node["negatives"].getStr),
    negativeProbability: node{"q"}.getFloat / max(1, nClasses - 1).float,
    minState: max(minState - boundary, -maxAbsState).int16,
    maxState: min(maxState - boundary, maxAbsState).int16,
    boostIncMask: -node{"boostTpInc"}.getBool.int16,
    boostDecMask: -node{"boostTpDec"}.getBool.int16)
  result.maxSum = node{"T"}.getFloat(nClauses / (if isClassic: 2 else: 1))
  result.minSum = if task == "regression": 0.0 else: -result.maxSum
  if (let bounds = node{"T"}.toFloats; bounds.len == 2):
    (result.minSum, result.maxSum) = (bounds[0], bounds[1])

  let width = 64 * result.nWords
  let totalClauses = nClauses * (if result.isCoalesced: 1 else: nClasses)
  if not isFresh and savedStates.len != totalClauses * nLiterals:
    raise newException(ValueError, "the model's states don't match its machine's dimensions")
  let initialState = node{"taInit"}.getInt(boundary - 1)
  result.states = repeat(-1'i16, totalClauses * width)
  result.nBlocks = (totalClauses + 63) div 64
  result.includeMasks.setLen totalClauses * result.nWords
  result.clausesByLiteral.setLen nLiterals * result.nBlocks
  result.clauseLengths.setLen totalClauses
  for clause in 0..<totalClauses:
    for literal in 0..<nLiterals:
      let state = if isFresh: initialState else: savedStates[clause * nLiterals + literal].int
      result.states[clause * width + literal] =
        clamp(state - boundary, result.minState.int, result.maxState.int).int16
    for word in 0..<result.nWords: result.updateIncludes(clause, word)

  let polarity = node{"polarity"}.getStr("halves")
  for class in 1..nClasses:
    var signs: seq[int]
    for index in 0..<nClauses:
      let isFirstGroup = if "halves" in polarity: index < nClauses div 2 else: index mod 2 == 0
      signs.add(if isFirstGroup != ("reversed" in polarity) or not hasNegativeClauses: 1 else: -1)
    if result.isCoalesced: rng.shuffle signs
    result.weights.add signs
  if not (isFresh or isClassic): result.weights = node["weights"].flattenInts
  if result.weights.len != nClasses * nClauses:
    raise newException(ValueError, "the model's weights don't match its machine's dimensions")

  result.randomTable.setLen randomTableSize
  for index in 0..<int(randomTableSize / node["s"].getFloat): result.randomTable[index] = -1
  rng.shuffle result.randomTable
  for index in 0..<width: result.randomTable.add result.randomTable[index] + 0 # wrap-around
  result.falsified.setLen result.nBlocks
  (result.isTrue, result.isFalse) = (newSeq[int16](width), newSeq[int16](width))

# From raw inputs to literals.

proc computeValue(gun: Gun, input: EncodedInput): float =
  template readOperand(index: int): float = gun.history[0][input.columns[index]]
  let laggedValue = gun.history[min(input.lag, gun.history.len - 1)][input.columns[0]]
  case input.op
  of column, earlier: result = laggedValue
  of change: result = readOperand(0) - laggedValue
  of difference: result = readOperand(0) - readOperand(1)
  of sum: result = readOperand(0) + readOperand(1)
  of ratio: result = readOperand(0) / readOperand(1)
  of projection:
    for index, weight in input.weights: result += weight * readOperand(index)

proc encodeLatestRow(gun: Gun): seq[uint64] =
  ## The packed literals of `history[0]`: its bits, then their negations.
  var bits: seq[bool]
  for input in gun.inputs:
    let value = gun.computeValue(input)
    for threshold in input.thresholds: bits.add value > threshold
    for category in input.categories: bits.add value == category
    if input.hasMissingBit: bits.add value.isNaN
  result.setLen gun.machine.nWords
  for index, bit in bits:
    let literal = if bit: index else: index + bits.len
    result[literal div 64].setBit(literal mod 64)

# The gun.

proc loadGun*(path: string, fresh = false): Gun =
  ## With `fresh`, the machine starts untrained, as it does in `model.play`.
  var text = readFile(path)
  let states = text.extractStates()
  let file = parseJson(text)
  if file{"formatVersion"}.getInt != 1 or file{"format"}.getStr != "tmdiag model":
    raise newException(ValueError, path & " is not a model of version 1 from `tmdiag tune`")
  result = Gun(
    classValues: file{"values"}.toFloats, labelRange: file{"labelRange"}.toFloats,
    rng: initRand(1 + file{"options", "seed"}.getBiggestInt),
    replayCount: file{"options", "replay"}.getInt,
    hasHitTargets: file{"options", "hitTargets"}.getBool,
    isBalanced: file{"options", "balanceClasses"}.getBool, history: initDeque[seq[float]]())
  for source in file["encoding"]["sources"]:
    result.sourceNames.add source["name"].getStr
    result.categoryNames.add source{"words"}.getElems.mapIt(it.getStr)
  for input in file["encoding"]["inputs"]:
    result.inputs.add EncodedInput(
      op: parseEnum[InputOp](input{"op"}.getStr("column")), columns: input["columns"].flattenInts,
      lag: input{"lag"}.getInt, weights: input{"weights"}.toFloats,
      thresholds: input{"above"}.toFloats, categories: input{"equals"}.toFloats,
      hasMissingBit: input{"missing"}.getBool)
  result.machine = initMachine(file["machine"], states, fresh, result.rng)
  let nBits = result.inputs.mapIt(it.thresholds.len + it.categories.len + it.hasMissingBit.ord).sum
  if 2 * nBits != result.machine.nLiterals:
    raise newException(ValueError, path & ": the encoding's bit count is not the machine's nBits")
  result.regressionRange = file["machine"]{"yRange"}.toFloats
  result.within = file{"options", "within"}.getFloat
  result.classCounts.setLen result.machine.nClasses
  if result.classValues.len == 0:
    result.classValues = toSeq(0..<result.machine.nClasses).mapIt(it.float)

proc encodeCategory*(gun: Gun, name, category: string): float =
  ## The input value for `category` in the column `name`. An unknown category sets no bit.
  let index = gun.sourceNames.find(name)
  if index < 0: -1.0 else: gun.categoryNames[index].find(category).float

proc newRound*(gun: Gun) =
  ## Clear the history that lagged inputs read. Call `learn` for any waves in flight first.
  gun.history.clear()

proc aim*(gun: Gun, inputs: openArray[(string, float)]): Wave =
  ## Call it on every tick, as the log had a row for each. `inputs` are named after the log's
  ## columns, in any order, with NaN for a missing value. Unused columns may be omitted.
  var (row, isGiven) = (newSeq[float](gun.sourceNames.len), newSeq[bool](gun.sourceNames.len))
  for (name, value) in inputs:
    let index = gun.sourceNames.find(name)
    if index >= 0: (row[index], isGiven[index]) = (value, true)
  for input in gun.inputs:
    for index in input.columns:
      if not isGiven[index]: raise newException(KeyError, "the gun needs " & gun.sourceNames[index])
  gun.history.addFirst row
  if gun.history.len > gun.inputs.mapIt(it.lag).max + 1: discard gun.history.popLast()

  result.literals = gun.encodeLatestRow()
  gun.machine.evaluateClauses(result.literals)
  var bestSum = -Inf
  for class in 0..<gun.machine.nClasses:
    var classSum = gun.machine.computeClassSum(class, gun.machine.emptyFires).float
    if gun.machine.clipsSums: classSum = classSum.clamp(gun.machine.minSum, gun.machine.maxSum)
    if classSum > bestSum: (bestSum, result.class) = (classSum, class)
  result.aim = gun.classValues[result.class]
  if (let bounds = gun.regressionRange; bounds.len > 0):
    let fraction = (bestSum - gun.machine.minSum) / (gun.machine.maxSum - gun.machine.minSum)
    result.aim = bounds[0] + fraction.clamp(0, 1) * (bounds[1] - bounds[0])

proc findClass(gun: Gun, label: float): int =
  ## The bin of `label` in `labelRange`, or without one the class with the nearest value.
  if gun.labelRange.len == 0: return gun.classValues.mapIt(abs(it - label)).minIndex
  let (minLabel, maxLabel) = (gun.labelRange[0], gun.labelRange[1])
  let nBins = gun.classValues.len.float
  int(clamp((label - minLabel) * nBins / (maxLabel - minLabel), 0, nBins - 1))

proc computeTargets(gun: Gun, sample: TrainingSample): seq[float] =
  ## Each class's target from 0 to 1. With `hitTargets`, it is 1 for every class that would hit.
  if (let bounds = gun.regressionRange; bounds.len > 0):
    return @[clamp((sample.label - bounds[0]) / (bounds[1] - bounds[0]), 0, 1)]
  for class, value in gun.classValues:
    let isHit = gun.hasHitTargets and abs(value - sample.label) <= sample.within
    result.add float(class == sample.class or isHit)

proc trainWeighted(gun: Gun, sample: TrainingSample) =
  ## Train on `sample` as many times as its weight, rounded stochastically.
  for _ in 1..int(min(sample.weight, maxSampleWeight) + gun.rng.rand(1.0)):
    gun.machine.trainSample(sample, gun.computeTargets(sample), gun.rng)

proc learn*(gun: Gun, wave: Wave, label: float, within = NaN) =
  ## Train on a resolved wave. `label` is the correct aim, and `within` the tolerance of a hit.
  if label.isNaN or wave.literals.len != gun.machine.nWords:
    raise newException(ValueError, "`wave` must come from this gun's `aim`, and `label` not be NaN")
  var sample = TrainingSample(literals: wave.literals, class: gun.findClass(label), label: label,
                              within: if within.isNaN: gun.within else: within, weight: 1)
  inc gun.classCounts[sample.class]
  if gun.isBalanced:
    let counts = gun.classCounts
    sample.weight = counts.sum / (counts[sample.class] * counts.countIt(it > 0))
  if gun.replayCount > 0:
    if gun.replayBuffer.len < replayCapacity: gun.replayBuffer.add sample
    else: gun.replayBuffer[gun.rng.rand(replayCapacity - 1)] = sample
  for _ in 1..gun.replayCount:
    gun.trainWeighted(gun.replayBuffer[gun.rng.rand(gun.replayBuffer.high)])
  gun.trainWeighted(sample)
