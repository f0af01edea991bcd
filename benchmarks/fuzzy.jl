# Tsetlin.jl's side of fuzzy.py: julia fuzzy.jl LIBRARY DIRECTORY INDEXED BITS CLAUSES T S L LF EPOCHS
include(abspath(ARGS[1]))
const directory, index = ARGS[2], ARGS[3] == "True"
const width, clauses, T, S, L, LF, epochs = parse.(Int, ARGS[4:end])
include(joinpath(directory, "export.jl"))

read_bytes(name) = read(joinpath(directory, name))
read_inputs(name) = map(row -> Tsetlin.TMInput(row .== 1), eachcol(reshape(read_bytes(name), width, :)))

function measure_cpu_seconds(action)
    start = ccall(:clock, Clong, ())
    action()
    (ccall(:clock, Clong, ()) - start) / 1e6
end

function main()
    X, Y, test_X, test_Y = read_inputs("X"), read_bytes("Y"), read_inputs("test_X"), read_bytes("test_Y")
    create_machine() = Tsetlin.TMClassifier(X[1], Y, clauses, T, S, L, LF)
    Tsetlin.train!(create_machine(), X[1:100], Y[1:100]; index)  # compiles
    tm, training_seconds, accuracies = create_machine(), Float64[], Float64[]
    while length(training_seconds) < 10 && sum(training_seconds) < 1
        tm = create_machine()
        push!(training_seconds, measure_cpu_seconds(() -> foreach(_ -> Tsetlin.train!(tm, X, Y; index), 1:epochs)))
        push!(accuracies, Tsetlin.accuracy(Tsetlin.predict(tm, test_X), test_Y))
    end
    prediction_seconds = minimum(_ -> measure_cpu_seconds(() -> Tsetlin.predict(tm, test_X; index)), 1:5)
    println(sum(training_seconds) / length(training_seconds), " ", prediction_seconds, " ", sum(accuracies) / length(accuracies))

    export_tmdiag(tm, joinpath(directory, "machine.json"))
    sums = [Int32(-(Tsetlin.vote(tm, bank, x)...)) for x in test_X for bank in tm.clauses]
    write(joinpath(directory, "sums"), sums)
end

main()
