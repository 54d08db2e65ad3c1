//! A file that is written to while a program is mapped from it.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use depute::ir::{Builder, DType, TensorType, args};
use depute::{Backends, Program, Tensor};
use depute_tests::{lower, run, session};

const WIDTH: usize = 256;

fn filled(shape: &[usize], value: f64) -> Tensor {
    Tensor::from_values(DType::F32, shape, &vec![value; shape.iter().product()]).unwrap()
}

fn model(weight: f64) -> Program {
    let mut builder = Builder::new();
    let weight = builder.constant("weight", filled(&[WIDTH, WIDTH], weight));
    let x = builder.input("x", TensorType::new(DType::F32, [1, WIDTH]));
    let y = builder.call("aten.mm.default", args![x, weight]).unwrap();
    Program::new(builder.finish(vec![y])).unwrap()
}

fn answer(session: &mut depute::runtime::Session) -> Result<f64, depute::runtime::Error> {
    Ok(run(session, &[filled(&[1, WIDTH], 1.0)])?[0].to_vec::<f64>()?[0])
}

fn set_time(path: &Path, time: SystemTime) {
    File::options().write(true).open(path).unwrap().set_modified(time).unwrap();
}

/// Two versions of one model, of the same length and the same time.
struct ModelVersions {
    _folder: tempfile::TempDir,
    loaded: PathBuf,
    other: PathBuf,
}

const SAVED_AT: Duration = Duration::from_secs(1_000_000);

impl ModelVersions {
    fn saved_by(save: impl Fn(&Program, &Path)) -> ModelVersions {
        let folder = tempfile::tempdir().unwrap();
        let [loaded, other] = ["loaded", "other"].map(|name| folder.path().join(name));
        for (path, weight) in [(&loaded, 1.0), (&other, 2.0)] {
            save(&model(weight), path);
            set_time(path, SystemTime::UNIX_EPOCH + SAVED_AT);
        }
        ModelVersions { _folder: folder, loaded, other }
    }

    fn of_each_kind() -> [ModelVersions; 2] {
        [
            ModelVersions::saved_by(|program, path| depute::save_pt2(program, path).unwrap()),
            ModelVersions::saved_by(|program, path| depute::save(&lower(program, &["cpu"]), path).unwrap()),
        ]
    }

    fn copy_over(&self) {
        fs::copy(&self.other, &self.loaded).unwrap();
    }

    fn copy_over_with_time(&self) {
        self.copy_over();
        set_time(&self.loaded, SystemTime::UNIX_EPOCH + SAVED_AT);
    }

    fn truncate(&self) {
        File::create(&self.loaded).unwrap();
    }

    fn patch(&self) {
        let mut file = File::options().write(true).open(&self.loaded).unwrap();
        file.seek(SeekFrom::Start(4096)).unwrap();
        file.write_all(&[0; 64]).unwrap();
    }
}

const CHANGES: [fn(&ModelVersions); 4] =
    [ModelVersions::copy_over, ModelVersions::copy_over_with_time, ModelVersions::truncate, ModelVersions::patch];

#[track_caller]
fn assert_overwritten<T>(outcome: Result<T, impl ToString>) {
    let message = outcome.err().expect("it succeeded").to_string();
    assert!(message.contains("loaded was overwritten while it was loaded"), "{message}");
}

#[test]
fn nothing_runs_or_is_saved_from_a_file_that_has_changed() {
    for change in CHANGES {
        for versions in ModelVersions::of_each_kind() {
            let program = depute::load(&versions.loaded).unwrap();
            let packed_later = lower(&program, &["cpu"]);
            let mut session = session(&program);
            assert_eq!(answer(&mut session).unwrap(), WIDTH as f64);
            change(&versions);

            assert_overwritten(answer(&mut session));
            assert_overwritten(session.module().session());
            let copy = versions.other.with_file_name("copy");
            for program in [&program, &packed_later, &lower(&program, &["cpu"])] {
                assert_overwritten(Backends::default().runtime().load(program));
                assert_overwritten(depute::save(program, &copy));
                assert_overwritten(depute::save_pt2(program, &copy));
            }
            assert!(!copy.exists());
        }
    }
}

#[test]
fn a_change_in_the_middle_of_a_call_fails_it_and_keeps_the_state() {
    let ones = vec!["1.0"; 1 << 14].join(", ");
    let text = format!(
        r#"%w = parameter "w" [{ones}] : f32[16384]  %count = state buffer "count" [0.0] : f32[]  %x = input : f32[1]
        %y = opaque "mine.change.default"("x" = %x) : f32[1]  %z = aten.mul.Tensor(%w, %y)
        %next = aten.add.Tensor(%count, 1)  write %count <- %next  return (%z)"#
    );
    for change in CHANGES {
        let versions = ModelVersions::saved_by(|_, path| {
            let weight = if path.ends_with("loaded") { "1.0" } else { "2.0" };
            depute::save(&text.replace("1.0", weight).parse().unwrap(), path).unwrap();
        });
        let program = depute::load(&versions.loaded).unwrap();
        let runtime = Backends::default().runtime().clone().with_kernel("mine.change", move |_, _, _| {
            change(&versions);
            Ok(())
        });
        let mut session = runtime.load(&program).unwrap().session().unwrap();
        assert_overwritten(run(&mut session, &[filled(&[1], 1.0)]));
        assert_eq!(session.state().unwrap()[0].1.to_vec::<f64>(), [0.0]);
    }
}

#[test]
fn an_output_that_is_a_weight_outlasts_a_change() {
    let versions = ModelVersions::saved_by(|program, path| {
        let weight = program.graph().nodes().find_map(|node| node.as_constant().cloned()).unwrap();
        let mut builder = Builder::new();
        let weight = builder.constant("weight", weight);
        depute::save(&Program::new(builder.finish(vec![weight])).unwrap(), path).unwrap();
    });
    let mut session = session(&depute::load(&versions.loaded).unwrap());
    let outputs = session.run(&[]).unwrap();
    versions.copy_over();
    assert_eq!(outputs.iter().next().unwrap().get::<f64>(0), 1.0);
}

#[test]
fn what_leaves_the_contents_alone_is_no_change() {
    for versions in ModelVersions::of_each_kind() {
        let mut session = session(&depute::load(&versions.loaded).unwrap());
        let link = versions.loaded.with_file_name("link");
        let mut read_only = fs::metadata(&versions.loaded).unwrap().permissions();
        read_only.set_readonly(true);
        let steps: [&dyn Fn(); 4] = [
            &|| fs::hard_link(&versions.loaded, &link).unwrap(),
            &|| depute::save(&model(3.0), &versions.loaded).unwrap(),
            &|| fs::set_permissions(&link, read_only.clone()).unwrap(),
            &|| fs::remove_file(&link).unwrap(),
        ];
        for step in steps {
            step();
            assert_eq!(answer(&mut session).unwrap(), WIDTH as f64);
        }
    }
}
