// The code of each op. This file is both C++ and Rust, so that the kernel and `encode.rs` share one list.
enum Code {
    End, HandBack, Restart, Bitmask, Force, Edit, ResolveInfinities,
    Divide, DivideByEntropy, MapCubic, MapPeak, Normalize, RemoveLeaders,
    KeepCount, KeepMass, KeepTypical, KeepThreshold, KeepDeviations, KeepEntropy, KeepCurvature, KeepZipf,
    KeepSurvivorCurvature, Measure, Draw, Reject, TakeFirst, Take, Stand, Report, List, Survey, WriteMasses, WriteRow
}
