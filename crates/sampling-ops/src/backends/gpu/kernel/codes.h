// The code of each op. This file is compiled both as C++ and as Rust, so that the kernel and `encode/mod.rs` share one
// list. It can hold only what both languages accept, so the semicolon that C++ needs is in `numbers.h`.
enum Code {
    End, HandBack, Restart, Bitmask, Force, Edit, ResolveInfinities,
    Divide, DivideByEntropy, MapCubic, MapPeak, Normalize, RemoveLeaders,
    KeepCount, KeepMass, KeepTypical, KeepThreshold, KeepDeviations, KeepEntropy, KeepCurvature, KeepZipf,
    KeepSurvivorCurvature, Measure, Draw, Reject, TakeFirst, Take, Stand, Report, List, Survey, WriteMasses, WriteRow,
    // Only a filter's program has these.
    RestartBesideNan, Repair, Remember, Guide, EditByTable, PenalizeIds, KeepRanges, PreferFrom,
    HandOver, WriteRanks, WriteLogprobs
}
