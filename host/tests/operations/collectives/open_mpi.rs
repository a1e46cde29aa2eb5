//! The same seeded calls through Open MPI.
//!
//! `reference.c` reads a file of 64-bit words. For each group it has the sizes of the two sides and the
//! number of calls, and then a 0 ends it. A call is its kind, root, whether it is in place, its
//! operator and its type, and then each member's input, output and two lists of ranges. Each list
//! starts with its length.

use std::fs::{self, File};
use std::io::{BufReader, BufWriter, Read, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;

use bellwire::TransportKind;
use bellwire::coll::{Kind, Root};
use zerocopy::IntoBytes;

use super::cases::{KINDS, Part, SIDES, Spec};
use super::operators::INTEGERS;
use super::{cases_for, on_threads, run_cases};
use crate::common::{self, Scene};

const COMPOSE: usize = 10;
const U64: usize = 3;

/// What a member got from a call, and how much of that MPI defines.
struct Outcome {
    what: String,
    output: Vec<u64>,
    defined: usize,
}

struct Script {
    file: BufWriter<File>,
    outcomes: [Vec<Outcome>; 17],
}

impl Script {
    fn numbers(&mut self, numbers: impl IntoIterator<Item = usize>) {
        numbers.into_iter().for_each(|it| self.file.write_all((it as u64).as_bytes()).unwrap());
    }

    fn part(&mut self, part: &Part) {
        for list in [part.input.as_deref().unwrap_or_default(), &part.output] {
            self.numbers([list.len()]);
            self.file.write_all(list.as_bytes()).unwrap();
        }
        for ranges in [&part.input_ranges, &part.output_ranges] {
            self.numbers([ranges.len()]);
            self.numbers(ranges.iter().flat_map(|range: &Range<usize>| [range.start, range.len()]));
        }
    }

    fn collectives(&mut self, scene: &Scene, sides: [usize; 2]) {
        let cases = cases_for(sides);
        let outputs = run_cases(scene, sides, &cases);
        self.numbers([sides[0], sides[1], cases.len()]);
        for (spec, parts) in &cases {
            let operator = if spec.commutes { 0 } else { COMPOSE };
            self.numbers([number_of(spec.kind), spec.root, spec.is_in_place.into(), operator, U64]);
            parts.iter().for_each(|part| self.part(part));
        }
        for (member, outputs) in outputs.into_iter().enumerate() {
            self.outcomes[member].extend(cases.iter().zip(outputs).map(
                |((spec, parts), output)| {
                    let defined = defined(spec, member, &parts[member]);
                    Outcome { what: format!("{spec:?}"), output, defined }
                },
            ));
        }
    }

    /// Each operator on each type, over words that are full of zeros and small numbers.
    fn operators(&mut self, scene: &Scene, size: usize) {
        let input = |member: usize| {
            let rng = &mut fastrand::Rng::with_seed(member as u64);
            (0..200)
                .map(|_| rng.u64(..) & rng.u64(..) & u64::MAX >> rng.u32(..64))
                .collect::<Vec<_>>()
        };
        let outputs = on_threads(scene, size, &|member, mut worker, addresses| {
            let group = worker.group(1, addresses).unwrap();
            let mut outputs = vec![input(member); 40];
            let calls = INTEGERS.as_flattened().iter().zip(&mut outputs);
            calls.for_each(|(allreduce, words)| allreduce(&mut worker, group, words));
            outputs
        });
        self.numbers([size, 0, 40]);
        for number in 0..40 {
            self.numbers([number_of(Kind::Allreduce), 0, 1, number % 10, number / 10]);
            for (member, outputs) in outputs.iter().enumerate() {
                let (input_ranges, output_ranges, expected) = Default::default();
                let (root, output) = (Root::Local(0), input(member));
                self.part(&Part {
                    root,
                    input: None,
                    output,
                    input_ranges,
                    output_ranges,
                    expected,
                });
                let what = format!("operator {} on type {}", number % 10, number / 10);
                self.outcomes[member].push(Outcome {
                    what,
                    output: outputs[number].clone(),
                    defined: 200,
                });
            }
        }
    }
}

/// What `reference.c` calls a kind.
fn number_of(kind: Kind) -> usize {
    KINDS.iter().position(|&it| it == kind).unwrap()
}

fn defined(spec: &Spec, member: usize, part: &Part) -> usize {
    match spec.kind {
        Kind::Exscan if member == 0 => 0,
        Kind::ReduceScatter if spec.is_in_place => part.output.len() / spec.size(),
        Kind::ReduceScatterv if spec.is_in_place => part.input_ranges[member].len(),
        _ => part.output.len(),
    }
}

#[track_caller]
fn succeed(command: &mut Command) {
    assert!(command.status().expect("cannot run it").success(), "{command:?} failed");
}

#[test]
#[ignore = "needs cc, and Open MPI's prefix in BELLWIRE_TEST_OPEN_MPI"]
fn integer_results_equal_open_mpis() {
    common::on(TransportKind::Shm, |scene| {
        let prefix = PathBuf::from(std::env::var_os("BELLWIRE_TEST_OPEN_MPI").expect("no prefix"));
        let directory = tempfile::tempdir().unwrap();
        let path = |name: &str| directory.path().join(name);
        let file = BufWriter::new(File::create(path("calls")).unwrap());
        let mut script = Script { file, outcomes: Default::default() };
        for sides in (1..=17).map(|size| [size, 0]).chain(SIDES) {
            script.collectives(scene, sides);
        }
        script.operators(scene, 5);
        script.numbers([0]);
        script.file.flush().unwrap();

        fs::write(path("reference.c"), include_str!("reference.c")).unwrap();
        let mut compile = Command::new(prefix.join("bin/mpicc"));
        compile.env("OMPI_CC", "cc").args(["-Wall", "-Werror", "reference.c", "-o", "reference"]);
        succeed(compile.current_dir(&directory));
        let mut run = Command::new(prefix.join("bin/mpirun"));
        run.args("--allow-run-as-root --map-by :oversubscribe --bind-to none -n 17".split(' '));
        run.args("--mca pml ob1 --mca btl self,sm --mca mpi_yield_when_idle 1".split(' '));
        // Its vector kernels give other sums of 8-bit items that overflow than its plain ones do.
        run.args(["--mca", "op", "^avx"]);
        succeed(run.arg("./reference").current_dir(&directory));

        for (member, outcomes) in script.outcomes.iter().enumerate() {
            let mut file = BufReader::new(File::open(path(&format!("outputs.{member}"))).unwrap());
            for Outcome { what, output, defined } in outcomes {
                let mut theirs = vec![0u64; output.len()];
                file.read_exact(theirs.as_mut_bytes()).unwrap();
                assert!(theirs[..*defined] == output[..*defined], "member {member} of {what}");
            }
            assert_eq!(file.read(&mut [0]).unwrap(), 0);
        }
        println!("{} calls have the same results", script.outcomes[0].len());
    });
}
