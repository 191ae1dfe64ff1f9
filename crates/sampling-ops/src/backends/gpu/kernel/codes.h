// The code of each op. This file is compiled both as C++ and as Rust, so that the kernel and `encode/mod.rs` share one
// list. It can hold only what both languages accept, so the semicolon that C++ needs is in `numbers.h`.
enum Code {
    End, Unknown, Restart, RestartBesideNan, Repair, Remember, Guide, Bitmask, Edit, KeepRanges, PreferFrom,
    ResolveInfinities, Divide, DivideByEntropy, MapCubic, MapPeak, Normalize, RemoveLeaders,
    KeepCount, KeepMass, KeepTypical, KeepThreshold, KeepDeviations, KeepEntropy, KeepCurvature, KeepZipf,
    KeepSurvivorCurvature, Measure, Draw,
    // Only a step's program has these.
    Force, Favour, PlayTournament, DrawKeyed, Reject, WeighExcess, TakeFirst, Take, Stand,
    Report, ReportEntropy, List, ListSurvivors, Survey, WriteMasses, WriteRow,
    // Only a filter's program has these.
    EditByTable, PenalizeIds, HandOver, WriteRanks, WriteLogprobs
}
