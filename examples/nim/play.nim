## Runs a tuned gun over a battle log, and prints each tick's aim. The gun starts untrained, or
## with `trained` from the model's saved states.
##
##   nim c -r -d:release examples/nim/play.nim model.json battle.csv [trained]
##
## Besides the model's inputs, the log has `round`, `turn`, `resolved_turn`, `guess_factor` and
## `half_width`. The hit rate and the CPU time per tick go to standard error.

import std/[os, sequtils, strformat, times]
import battlelog, tmgun

proc playBattle*(modelPath, logPath: string, fresh = true) =
  let (gun, log) = (loadGun(modelPath, fresh), readBattleLog(logPath))
  let (labels, within) = (log.extractColumn("guess_factor"), log.extractColumn("half_width"))
  let (rounds, turns) = (log.extractColumn("round"), log.extractColumn("turn"))
  let resolvedAt = log.extractColumn("resolved_turn")
  var pending: seq[tuple[row: int, wave: Wave]]
  var aims: seq[float]
  let startTime = cpuTime()
  for rowIndex, values in log.rows:
    let isNewRound = rowIndex > 0 and rounds[rowIndex] != rounds[rowIndex - 1]
    for (row, wave) in pending:
      if isNewRound or resolvedAt[row] <= turns[rowIndex]:
        gun.learn(wave, labels[row], within[row])
    pending.keepItIf(not isNewRound and resolvedAt[it.row] > turns[rowIndex])
    if isNewRound: gun.newRound()
    pending.add (rowIndex, gun.aim(zip(log.names, values)))
    aims.add pending[^1].wave.aim
  let microseconds = 1e6 * (cpuTime() - startTime) / aims.len.float
  let hitCount = toSeq(0..aims.high).countIt(abs(aims[it] - labels[it]) <= within[it])
  for aim in aims: echo aim
  let hitPercent = 100 * hitCount / aims.len
  stderr.writeLine &"hit {hitPercent:.1f}%, at {microseconds:.1f} microseconds a tick"

when isMainModule:
  if paramCount() < 2 or commandLineParams()[2..^1] notin [@[], @["trained"]]:
    quit "usage: play model.json battle.csv [trained]"
  try:
    playBattle(paramStr(1), paramStr(2), fresh = paramCount() == 2)
  except IOError, ValueError:
    quit getCurrentExceptionMsg()
