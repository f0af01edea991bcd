## Streams a Tsetlin gun's samples to a tmdiag service while the battle runs.
##
## Copy this one file into your bot. It needs only the standard library, and `--threads:on`.
## A background thread sends the requests, so `add` and `snapshot` never block and never raise.
## While the service is slow or down, samples queue. Past `capacity` they are dropped and counted.
##
##   let stream = openStream(nBits = 40, nClasses = 5, nClauses = 40, nStates = 64, s = 3.0)
##   stream.add(lits, label, order = firedAt, round = round, resolvedAt = tick, prediction = aim)
##   stream.snapshot(gun.exportTeams())
##   for alert in stream.takeAlerts(): echo alert.message
##   discard stream.close()

import std/[atomics, httpcore, json, locks, monotimes, net, os, streams, strutils, sysrand, times,
            uri]

when not compileOption("threads"):
  {.error: "tmdiag sends from a background thread: compile with --threads:on".}

const
  lingerMs = 200 ## how long a partial batch waits for more samples
  maxBatchSize = 1000 ## the batch size while the queue has a backlog
  maxQueuedSnapshots = 16
  responseTimeoutMs = 10_000
  maxBackoffMs = 2000

type
  Alert* = object
    kind*, message*, remedy*: string
    atSample*: int

  Status* = object
    ## From the service's latest response. The strings are empty until there is one.
    id*, healthLine*, healthLineOf*, accuracyOf*: string
    metric*: string ## the metric of the scores, such as "accuracy" or "hit"
    samplesSeen*: int
    accuracy*, baselineAccuracy*: float
    twinAccuracy*: float ## the score of the service's machine with your settings and samples

  GateError* = object of CatchableError
    ## The report meets a condition in `failOn`. `msg` names the condition.
    report*: JsonNode

  MessageKind = enum
    configMessage, sampleMessage, snapshotMessage, closeMessage, responseMessage, errorMessage
  Message = tuple[kind: MessageKind, payload: string]

  QueueNode = object
    next: ptr QueueNode
    kind: MessageKind
    size: int
    payload: UncheckedArray[char]

  MessageQueue = object
    ## A FIFO queue in the C heap. Nim 2's `Channel` transfers memory from the sending thread's
    ## heap, and freeing that after the thread has exited crashes the program.
    lock: Lock
    notEmpty: Cond
    head, tail: ptr QueueNode

  SharedState = object
    ## The state that the caller's thread and the sender thread share, all in the C heap.
    thread: Thread[ptr SharedState]
    outgoing, incoming: MessageQueue
    queuedSamples, queuedSnapshots, droppedSamples, droppedSnapshots: Atomic[int]
    isCancelled, isFinished: Atomic[bool]

  TmStream* = ref object
    ## The stream of one machine. Use it from one thread.
    shared: ptr SharedState ## nil after `close`
    url, apiKey: string
    nBits, nClasses, capacity: int
    latestStatus: Status
    alerts: seq[Alert]
    error: string
    finalDroppedSamples, finalDroppedSnapshots: int ## the counts after `close`

  Sender = object
    shared: ptr SharedState
    url, apiKey, createBody, idempotencyKey, streamId, lastError: string
    nextSeq, reportedDropCount: int

  JsonResponse = tuple[code: int, body: JsonNode]
  HttpResponse = tuple[code: int, headers: HttpHeaders, body: string]

proc calloc(count, size: csize_t): pointer {.importc, header: "<stdlib.h>".}
proc free(memory: pointer) {.importc, header: "<stdlib.h>".}

proc allocateZeroed(T: typedesc, extraBytes = 0): ptr T =
  result = cast[ptr T](calloc(1, csize_t(sizeof(T) + extraBytes)))
  doAssert result != nil, "out of memory"

proc initQueue(queue: var MessageQueue) =
  initLock queue.lock
  initCond queue.notEmpty

proc pushMessage(queue: var MessageQueue, kind: MessageKind, payload = "") =
  let node = QueueNode.allocateZeroed(payload.len)
  (node.kind, node.size) = (kind, payload.len)
  copyMem(addr node.payload, payload.cstring, payload.len)
  withLock queue.lock:
    if queue.head == nil: queue.head = node else: queue.tail.next = node
    queue.tail = node
    signal queue.notEmpty

proc hasMessage(queue: var MessageQueue): bool =
  withLock queue.lock: result = queue.head != nil

proc popMessage(queue: var MessageQueue): Message =
  ## Blocks while the queue is empty.
  var node: ptr QueueNode
  withLock queue.lock:
    while queue.head == nil: wait(queue.notEmpty, queue.lock)
    node = queue.head
    queue.head = node.next
  result = (node.kind, newString(node.size))
  if node.size > 0: copyMem(addr result.payload[0], addr node.payload, node.size)
  free node

proc deinitQueue(queue: var MessageQueue) =
  while queue.hasMessage: discard queue.popMessage()
  deinitCond queue.notEmpty
  deinitLock queue.lock

# HTTP. On Nim 2, `std/httpclient` loops forever if the peer closes the connection during a send.

when defined(ssl):
  var tlsContext {.threadvar.}: SslContext

proc readExactly(socket: Socket, size, timeoutMs: int): string =
  if size > 0: result = socket.recv(size, timeoutMs)
  if result.len < size: raise newException(IOError, "the response body was truncated")

proc readResponse(socket: Socket, timeoutMs: int): HttpResponse =
  let statusLine = socket.recvLine(timeoutMs).splitWhitespace
  if statusLine.len < 2: raise newException(IOError, "the connection closed without a response")
  result = (statusLine[1].parseInt, newHttpHeaders(), "")
  while (let header = socket.recvLine(timeoutMs).split(':', 1); header.len == 2):
    result.headers[header[0]] = header[1].strip
  if result.headers.hasKey("Transfer-Encoding"):
    while (let size = socket.recvLine(timeoutMs).split(';')[0].parseHexInt; size > 0):
      result.body.add socket.readExactly(size + 2, timeoutMs)[0..^3]
  elif result.headers.hasKey("Content-Length"):
    result.body = socket.readExactly(result.headers["Content-Length"].parseInt, timeoutMs)
  else:
    while (let chunk = socket.recv(4096, timeoutMs); chunk != ""): result.body.add chunk

proc sendPost(url, apiKey, body: string, timeoutMs = -1, idempotencyKey = ""): HttpResponse =
  ## Send one POST request on a new connection.
  let (uri, isHttps) = (parseUri(url), url.startsWith("https:"))
  let port = if uri.port != "": uri.port.parseInt elif isHttps: 443 else: 80
  let socket = dial(uri.hostname, Port(port))
  defer: socket.close()
  if isHttps:
    when defined(ssl):
      if tlsContext == nil: tlsContext = newContext()
      tlsContext.wrapConnectedSocket(socket, handshakeAsClient, uri.hostname)
    else: raise newException(IOError, "an https URL needs -d:ssl")
  var request = "POST " & $Uri(path: uri.path, query: uri.query) & " HTTP/1.1\r\n"
  for (name, value) in {
      "Host": url.split('/')[2], "Connection": "close", "Accept": "application/json",
      "Content-Type": "application/json", "Content-Length": $body.len,
      "Idempotency-Key": idempotencyKey,
      "Authorization": if apiKey == "": "" else: "Bearer " & apiKey}:
    if value != "": request.add name & ": " & value & "\r\n"
  request.add "\r\n" & body
  var offset = 0
  while offset < request.len:
    let byteCount = socket.send(addr request[offset], request.len - offset)
    if byteCount <= 0: break # a server that stopped reading may still have sent an error response
    offset += byteCount
  socket.readResponse(timeoutMs)

# The sender thread.

proc reportError(sender: var Sender, error: string) =
  ## Forward `error` to the caller's thread, unless it repeats the previous one.
  if error != sender.lastError: sender.shared.incoming.pushMessage(errorMessage, error)
  sender.lastError = error

proc tryPost(sender: var Sender, path, body: string): JsonResponse =
  ## `code` is 0 if there was no response.
  try:
    let key = if sender.streamId == "": sender.idempotencyKey else: ""
    let (code, headers, text) =
      sendPost(sender.url & path, sender.apiKey, body, responseTimeoutMs, key)
    # An error response may be a proxy's HTML page.
    let isJson = code in 200..299 or "json" in headers.getOrDefault("Content-Type").toString
    (code, if isJson: parseJson(text) else: newJObject())
  except CatchableError, Defect:
    (0, %*{"detail": getCurrentExceptionMsg()})

proc postWithRetry(sender: var Sender, path, body: string): JsonResponse =
  ## Retry with exponential backoff until the service accepts or rejects the idempotent request.
  var backoffMs = 0
  while not sender.shared.isCancelled.load:
    result = sender.tryPost(path, body)
    if result.code in 200..299: return
    sender.reportError(result.body{"detail"}.getStr("HTTP " & $result.code))
    if result.code in 400..499 and result.code notin [401, 403, 408, 429]: return
    sleep backoffMs
    backoffMs = min(2 * backoffMs + 25, maxBackoffMs)
  result = (0, newJNull())

proc forwardResponse(sender: var Sender, response: JsonNode) =
  response["id"] = %sender.streamId
  sender.lastError = ""
  sender.shared.incoming.pushMessage(responseMessage, $response)

proc ensureStream(sender: var Sender): bool =
  ## Create the stream on the service if it has no id yet. False if that fails.
  if sender.streamId == "":
    sender.idempotencyKey = ""
    for randomByte in urandom(16): sender.idempotencyKey.add randomByte.toHex
    let response = sender.postWithRetry("/v1/streams", sender.createBody)
    if response.code in 200..299:
      (sender.streamId, sender.nextSeq) = (response.body{"id"}.getStr, 0)
      sender.forwardResponse(response.body)
  sender.streamId != ""

proc sendBatch(sender: var Sender, batch: JsonNode): bool =
  ## True if the service accepted it. `seq` is assigned here, so that a dropped batch leaves no gap.
  let dropCount = sender.shared.droppedSamples.load
  batch["dropped"] = %(dropCount - sender.reportedDropCount)
  for attempt in 1..3:
    if not sender.ensureStream(): return
    batch["seq"] = %sender.nextSeq
    let response = sender.postWithRetry("/v1/streams/" & sender.streamId & "/batches", $batch)
    if response.code in 200..299:
      inc sender.nextSeq
      sender.reportedDropCount = dropCount
      sender.forwardResponse(response.body)
      return true
    elif response.code == 404: # the stream no longer exists, so create another
      sender.streamId = ""
    elif response.body{"expectedSeq"} != nil:
      sender.nextSeq = response.body{"expectedSeq"}.getInt
    elif batch.hasKey("teams"): # the snapshot may be the invalid part, so retry without it
      batch.delete("teams")
      atomicInc sender.shared.droppedSnapshots
    else:
      return

proc packTeams(teams: seq[seq[int16]]): string =
  ## Each team's length and states in binary. JSON encoding is too slow for the caller's thread.
  let buffer = newStringStream()
  for team in teams:
    buffer.write team.len.int32
    if team.len > 0: buffer.writeData(unsafeAddr team[0], team.len * sizeof(int16))
  buffer.data

proc unpackTeams(payload: string): JsonNode =
  let buffer = newStringStream(payload)
  result = newJArray()
  while not buffer.atEnd:
    let team = newJArray()
    for _ in 1..buffer.readInt32: team.add %buffer.readInt16.int
    result.add team

proc collectBatch(shared: ptr SharedState, batchSize: int): tuple[batch: JsonNode, isLast: bool] =
  ## Block until a batch is ready. A snapshot ends its batch, to keep its order among the samples.
  let samples = newJArray()
  result.batch = %*{"samples": samples}
  var message = shared.outgoing.popMessage()
  let deadline = getMonoTime() + initDuration(milliseconds = lingerMs)
  while message.kind == sampleMessage:
    samples.add parseJson(message.payload)
    if samples.len >= max(batchSize, maxBatchSize): return
    while not shared.outgoing.hasMessage:
      if samples.len >= batchSize or getMonoTime() > deadline: return
      sleep 5
    message = shared.outgoing.popMessage()
  if message.kind == snapshotMessage: result.batch["teams"] = unpackTeams(message.payload)
  result.isLast = message.kind == closeMessage

proc sendBatches(shared: ptr SharedState) =
  ## Create the stream, then send batches until it is closed or the sender is cancelled.
  let config = parseJson(shared.outgoing.popMessage().payload)
  let batchSize = config["batchSize"].getInt
  var sender = Sender(shared: shared, url: config["url"].getStr, apiKey: config["apiKey"].getStr,
                      createBody: config["createBody"].getStr)
  discard sender.ensureStream()
  while not shared.isCancelled.load:
    let (batch, isLast) = shared.collectBatch(batchSize)
    let (sampleCount, hasTeams) = (batch["samples"].len, batch.hasKey("teams"))
    if sampleCount > 0 or hasTeams or shared.droppedSamples.load > sender.reportedDropCount:
      if not sender.sendBatch(batch):
        shared.droppedSamples.atomicInc sampleCount
        shared.droppedSnapshots.atomicInc ord(batch.hasKey("teams"))
    shared.queuedSamples.atomicDec sampleCount
    shared.queuedSnapshots.atomicDec ord(hasTeams)
    if isLast:
      if sender.streamId != "":
        discard sender.postWithRetry("/v1/streams/" & sender.streamId & "/close", "{}")
      break

proc runSender(shared: ptr SharedState) {.thread.} =
  try:
    shared.sendBatches()
  except CatchableError, Defect: # an uncaught exception would terminate the process
    shared.incoming.pushMessage(errorMessage, "the sender stopped: " & getCurrentExceptionMsg())
  shared.isFinished.store true

# The caller's thread.

proc openStream*(nBits, nClasses, nClauses, nStates: int, s: float, name = "",
                 url = getEnv("TMDIAG_URL", "http://127.0.0.1:8000"),
                 apiKey = getEnv("TMDIAG_API_KEY"), machine: JsonNode = nil, spec: JsonNode = nil,
                 batchSize = 100, capacity = 50_000, options: JsonNode = nil,
                 project = "", `case` = "", revision = ""): TmStream =
  ## Returns immediately, even if the service is down. `machine` holds any further settings, such
  ## as `%*{"T": 15}`, and `spec` names the bits, such as `%"tm_pattern"`. `options` are those of
  ## any request. `project`, `case` and `revision` label the stream and its diagnoses.
  let body = %*{"machine": {
    "nBits": nBits, "nClasses": nClasses, "nClauses": nClauses, "nStates": nStates, "s": s}}
  if machine != nil:
    for key, value in machine: body["machine"][key] = value
  for (key, value) in {"name": name, "project": project, "case": `case`, "revision": revision}:
    if value != "": body[key] = %value
  if spec != nil: body["spec"] = spec
  if options != nil: body["options"] = options
  let shared = SharedState.allocateZeroed()
  result = TmStream(shared: shared, url: url.strip(leading = false, chars = {'/'}), apiKey: apiKey,
                    nBits: nBits, nClasses: nClasses, capacity: capacity)
  shared.outgoing.initQueue()
  shared.incoming.initQueue()
  shared.outgoing.pushMessage(configMessage, $ %*{
    "url": result.url, "apiKey": apiKey, "createBody": $body, "batchSize": batchSize})
  createThread(shared.thread, runSender, shared)

proc applyResponse(stream: TmStream, response: JsonNode) =
  stream.latestStatus = Status(
    id: response{"id"}.getStr,
    healthLine: response{"healthLine"}.getStr,
    healthLineOf: response{"healthLineOf"}.getStr,
    accuracyOf: response{"accuracyOf"}.getStr,
    metric: response{"metric"}.getStr,
    samplesSeen: response{"samplesSeen"}.getInt,
    accuracy: response{"accuracy"}.getFloat,
    baselineAccuracy: response{"baselineAccuracy"}.getFloat,
    twinAccuracy: response{"twin", "score", "accuracy"}.getFloat)
  for alert in response{"alerts"}.getElems:
    stream.alerts.add Alert(
      kind: alert{"kind"}.getStr, message: alert{"message"}.getStr,
      remedy: alert{"remedy"}.getStr, atSample: alert{"atSample"}.getInt)

proc pollSender(stream: TmStream) =
  ## Apply the responses and errors that the sender thread has queued, without blocking.
  while stream.shared != nil and stream.shared.incoming.hasMessage:
    let (kind, payload) = stream.shared.incoming.popMessage()
    if kind == errorMessage: stream.error = payload else: stream.applyResponse(parseJson(payload))

proc validateLiterals[T](stream: TmStream, lits: openArray[T]): string =
  ## Returns an error message, or "" if `lits` are valid.
  if lits.len notin [stream.nBits, 2 * stream.nBits]:
    return "a sample has " & $lits.len & " literals, but nBits is " & $stream.nBits
  for index, literal in lits:
    if ord(literal) notin 0..1: return "literal " & $index & " is neither 0 nor 1"
    if index >= stream.nBits and literal == lits[index - stream.nBits]:
      return "literal " & $index & " is not the negation of " & $(index - stream.nBits)

proc enqueueSample[T](stream: TmStream, lits: openArray[T], sample: JsonNode, labelError: string,
                      order, round, resolvedAt: int) =
  ## Drops an invalid sample here, because the service would reject its whole batch.
  stream.pollSender()
  let shared = stream.shared
  let error = if labelError != "": labelError else: stream.validateLiterals(lits)
  if error != "": stream.error = error
  if shared == nil:
    inc stream.finalDroppedSamples
  elif error != "" or shared.queuedSamples.load >= stream.capacity:
    atomicInc shared.droppedSamples
  else:
    var bits = newString(stream.nBits)
    for bit in 0..<stream.nBits: bits[bit] = "01"[ord(lits[bit])]
    sample["bits"] = %bits
    for (name, value) in {"order": order, "round": round, "resolvedAt": resolvedAt}:
      if value >= 0: sample[name] = %value
    atomicInc shared.queuedSamples
    shared.outgoing.pushMessage(sampleMessage, $sample)

proc add*[T](stream: TmStream, lits: openArray[T], label: int,
             order = -1, round = -1, resolvedAt = -1, prediction = -1) =
  ## Queue a labelled sample. `lits` are the bits followed by their negations, or the bits alone.
  ## `order` is the tick at which it was observed, and `resolvedAt` the tick at which its label
  ## became known. Pass each of `order`, `round` and `resolvedAt` in every call or in none.
  let sample = %*{"label": label}
  if prediction >= 0: sample["prediction"] = %prediction
  let error = if label in 0..<stream.nClasses and prediction < stream.nClasses: ""
              else: "a label or prediction is not one of the " & $stream.nClasses & " classes"
  stream.enqueueSample(lits, sample, error, order, round, resolvedAt)

proc add*[T](stream: TmStream, lits: openArray[T], label, within: float,
             order = -1, round = -1, resolvedAt = -1, prediction = NaN) =
  ## Queue a sample with a continuous label, such as a guess factor. `prediction` is the gun's aim,
  ## and is a hit if `abs(prediction - label) <= within`. The stream's metric is then the hit rate.
  let sample = %*{"label": label, "within": within}
  if abs(prediction) < Inf: sample["prediction"] = %prediction
  let error = if abs(label) < Inf and within >= 0 and within < Inf: ""
              else: "`label` must be finite, and `within` finite and non-negative"
  stream.enqueueSample(lits, sample, error, order, round, resolvedAt)

proc snapshot*(stream: TmStream, teams: seq[seq[int16]]) =
  ## Queue the machine's states, in the layout of `exportTeams()`.
  stream.pollSender()
  if stream.shared == nil:
    inc stream.finalDroppedSnapshots
  elif stream.shared.queuedSnapshots.load >= maxQueuedSnapshots:
    atomicInc stream.shared.droppedSnapshots
  else:
    atomicInc stream.shared.queuedSnapshots
    stream.shared.outgoing.pushMessage(snapshotMessage, packTeams(teams))

proc status*(stream: TmStream): Status =
  stream.pollSender()
  stream.latestStatus

proc takeAlerts*(stream: TmStream): seq[Alert] =
  ## The alerts received since the previous call.
  stream.pollSender()
  swap result, stream.alerts

proc lastError*(stream: TmStream): string =
  ## The most recent error message, or "". A later success does not clear it.
  stream.pollSender()
  stream.error

proc countQueuedSamples*(stream: TmStream): int =
  ## The number of samples that the service has not yet acknowledged.
  if stream.shared == nil: 0 else: stream.shared.queuedSamples.load

proc dropped*(stream: TmStream): int =
  ## The number of samples that were invalid, rejected by the service, or added to a full queue.
  if stream.shared == nil: stream.finalDroppedSamples else: stream.shared.droppedSamples.load

proc droppedSnapshots*(stream: TmStream): int =
  if stream.shared == nil: stream.finalDroppedSnapshots else: stream.shared.droppedSnapshots.load

proc warnDropped(stream: TmStream) =
  let cause = if stream.error != "": stream.error else: "the service was too slow"
  try: stderr.writeLine "tmdiag: " & $stream.dropped & " samples were dropped: " & cause
  except IOError: discard

proc close*(stream: TmStream, timeoutMs = 5000): bool =
  ## Wait up to `timeoutMs` for the queue to drain, and count the rest as dropped. Returns true if
  ## no sample was ever dropped; otherwise it also prints a warning to standard error.
  let shared = stream.shared
  if shared != nil:
    shared.outgoing.pushMessage(closeMessage)
    let deadline = getMonoTime() + initDuration(milliseconds = timeoutMs)
    while not shared.isFinished.load and getMonoTime() < deadline: sleep 2
    stream.pollSender()
    stream.finalDroppedSamples = shared.droppedSamples.load + shared.queuedSamples.load
    stream.finalDroppedSnapshots = shared.droppedSnapshots.load + shared.queuedSnapshots.load
    stream.shared = nil
    shared.isCancelled.store true
    if stream.finalDroppedSamples > 0: stream.warnDropped()
    if shared.isFinished.load: # otherwise the sender may be blocked in a call, and uses `shared`
      joinThread shared.thread
      shared.outgoing.deinitQueue()
      shared.incoming.deinitQueue()
      free shared
  stream.finalDroppedSamples == 0

proc diagnose*(stream: TmStream, options: JsonNode = nil, failOn = "", since = 0,
               last = 0, project = "", `case` = "", revision = ""): JsonNode =
  ## Request the full report. This blocks and raises on failure, so call it after `close`.
  ## `options` override the stream's, such as `%*{"targetAccuracy": 0.4}`. `since` skips the first
  ## samples, and `last` keeps only the latest. Raises `GateError` if the report meets a condition
  ## in `failOn`, such as "model,critical".
  if stream.status.id == "": raise newException(IOError, "no stream was opened: " & stream.error)
  var query = @{"since": $since}
  if last > 0: query.add ("last", $last)
  for pair in {"failOn": failOn, "project": project, "case": `case`, "revision": revision}:
    if pair[1] != "": query.add pair
  let url = stream.url & "/v1/streams/" & stream.status.id & "/diagnose?" & encodeQuery(query)
  let body = if options == nil: newJObject() else: %*{"options": options}
  let (code, headers, text) = sendPost(url, stream.apiKey, $body)
  if code == 412: raise (ref GateError)(msg: headers["Tmdiag-Gate"], report: parseJson(text))
  if code notin 200..299: raise newException(IOError, text)
  parseJson(text)
