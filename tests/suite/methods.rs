//! Several programs on shared weights and state.

use depute::ir::{Buffer, Builder, DType, Storage, args};
use depute::runtime::artifact::{self, Artifact};
use depute::runtime::{Error, Session};
use depute::{Backends, Package, Program, Target, Tensor};
use depute_conformance::Simulator;
use depute_tests::layers::floats;
use depute_tests::{lower, saved};
use fastrand::Rng;

const BUFFERS: &str = r#"%total = buffer "total" [1.0, 2.0] : f32[2]  %calls = buffer "calls" [0.0] : f32[1]"#;
const ADD: &str = "%x = input : f32[2]  %sum = aten.add.Tensor(%total, %x)  %more = aten.add.Tensor(%calls, 1)
    write %total <- %sum  write %calls <- %more  return ()";
const DOUBLE: &str = "%twice = aten.mul.Tensor(%total, 2)  write %total <- %twice  return ()";
const READ: &str = "%negated = aten.neg.default(%total)  return (%negated)";

fn program(body: &str) -> Program {
    format!("{BUFFERS}  {body}").parse().unwrap()
}

fn counter() -> Package {
    Package::new([("add", program(ADD)), ("double", program(DOUBLE)), ("read", program(READ))]).unwrap()
}

fn pair(values: [f64; 2]) -> Tensor {
    Tensor::from_values(DType::F32, &[2], &values).unwrap()
}

fn bytes_of(package: &Package) -> Vec<u8> {
    let mut bytes = Vec::new();
    Artifact::of_package(package).unwrap().write(&mut bytes).unwrap();
    bytes
}

/// A session of the counter after a trip through an artifact. `targets` has one for each method, or nothing.
fn session_on(targets: [&str; 3], simulators: &[&Simulator]) -> Session {
    let with = |backends: Backends, simulator: &&Simulator| backends.with((*simulator).clone(), (*simulator).clone());
    let backends = simulators.iter().fold(Backends::default(), with);
    let mut targets = targets.into_iter();
    let lowered = counter().try_map(|_, program| match targets.next().unwrap() {
        "" => Ok::<_, depute::Error>(program.clone()),
        target => Ok(depute::to_backend(program, &Target::parse(target)?.partitioner(&backends)?)?.program),
    });
    let file = Storage::new(Buffer::copy_of(&bytes_of(&lowered.unwrap())).unwrap());
    backends.runtime().load_package(&artifact::read_package(&file).unwrap()).unwrap().session().unwrap()
}

fn add(session: &mut Session, values: [f64; 2]) -> Result<(), Error> {
    session.run_method("add", &[pair(values).as_ref()?]).map(drop)
}

fn read(session: &mut Session) -> Vec<f64> {
    session.run_method("read", &[]).unwrap().iter().next().unwrap().to_vec()
}

fn state(session: &mut Session) -> Vec<(String, Vec<f64>)> {
    session.state().unwrap().into_iter().map(|(name, value)| (name.to_owned(), value.to_vec())).collect()
}

#[test]
fn a_buffer_is_one_piece_of_state_wherever_each_method_runs() {
    let [left, right] = [Simulator::new("left"), Simulator::new("right")];
    let places = ["", "cpu", "left", "right"];
    for choice in 0..places.len().pow(3) {
        let targets = [choice % 4, choice / 4 % 4, choice / 16].map(|place| places[place]);
        let mut session = session_on(targets, &[&left, &right]);
        add(&mut session, [10.0, 20.0]).unwrap();
        session.run_method("double", &[]).unwrap();
        assert_eq!(read(&mut session), [-22.0, -44.0], "{targets:?}");
        add(&mut session, [1.0, 1.0]).unwrap();
        assert_eq!(state(&mut session), [("total".into(), vec![23.0, 45.0]), ("calls".into(), vec![2.0])]);
        session.reset().unwrap();
        assert_eq!(read(&mut session), [-1.0, -2.0], "{targets:?}");
    }
}

#[test]
fn state_stays_on_a_device_that_the_methods_share() {
    let device = Simulator::new("device");
    let mut session = session_on(["device"; 3], &[&device]);
    let before = device.transfers();
    add(&mut session, [1.0, 1.0]).unwrap();
    session.run_method("double", &[]).unwrap();
    read(&mut session);
    let after = device.transfers();
    assert_eq!([after.uploads - before.uploads, after.downloads - before.downloads], [1, 1]);
}

#[test]
fn whichever_copy_of_a_device_fails_the_state_is_as_it_was() {
    let device = Simulator::new("device");
    let calls_value = Tensor::from_values(DType::F32, &[1], &[7.0]).unwrap();
    let total_value = pair([5.0, 6.0]);
    let values = [("total", total_value.as_ref().unwrap()), ("calls", calls_value.as_ref().unwrap())];
    for (is_call, least_failures) in [(true, 6), (false, 1)] {
        let change =
            |session: &mut Session| if is_call { add(session, [1.0, 1.0]) } else { session.set_state(&values) };
        let fails_after = |copies: &usize| {
            let mut session = session_on(["device", "cpu", "cpu"], &[&device]);
            session.run_method("double", &[]).unwrap();
            let before = state(&mut session);
            device.fail_copy_after(Some(*copies));
            let has_failed = change(&mut session).is_err();
            device.fail_copy_after(None);
            assert_eq!(state(&mut session) == before, has_failed, "after {copies} copies");
            add(&mut session, [0.0, 0.0]).unwrap();
            has_failed
        };
        assert!((0..).take_while(fails_after).count() >= least_failures);
    }
}

#[test]
fn state_can_be_set_saved_restored_and_cloned() {
    let device = Simulator::new("device");
    let file = tempfile::NamedTempFile::new().unwrap();
    for target in ["cpu", "device"] {
        let mut session = session_on([target; 3], &[&device]);
        session.set_state(&[("total", pair([5.0, 6.0]).as_ref().unwrap())]).unwrap();
        depute::save_state(&mut session, file.path()).unwrap();
        let mut clone = session.try_clone().unwrap();
        add(&mut session, [1.0, 1.0]).unwrap();
        assert_eq!([read(&mut session), read(&mut clone)], [[-6.0, -7.0], [-5.0, -6.0]]);
        depute::restore_state(&mut session, file.path()).unwrap();
        assert_eq!(state(&mut session), state(&mut clone));

        let zeros = pair([0.0; 2]);
        let zeros = zeros.as_ref().unwrap();
        let refusals = [
            (session.set_state(&[("total", zeros), ("calls", zeros)]), "the state `calls` is f32[1], not f32[2]"),
            (session.set_state(&[("total", zeros), ("sum", zeros)]), "the model has no state `sum`"),
            (session.restore_state(&[("total", zeros)]), "the state `calls` is missing"),
        ];
        for (outcome, message) in refusals {
            assert!(outcome.unwrap_err().to_string().starts_with(message), "{message}");
        }
        assert_eq!(read(&mut session), [-5.0, -6.0]);
    }
}

#[test]
fn a_branch_reads_what_another_method_wrote() {
    let branching = r#"%flag = input : bool[]  %pair = higher_order.cond(%flag,
        { %total = buffer "total" [1.0, 2.0] : f32[2]  %x = aten.neg.default(%total)  return (%x) },
        { %zeros = aten.zeros.default([2])  return (%zeros) }, [])
        %chosen = getitem(%pair, 0)  return (%chosen)"#;
    let package = Package::new([("add", program(ADD)), ("read", branching.parse().unwrap())]).unwrap();
    let lowered = package.try_map(|_, program| Ok::<_, Error>(lower(program, &["cpu"]))).unwrap();
    let mut session = Backends::default().runtime().load_package(&lowered).unwrap().session().unwrap();
    add(&mut session, [1.0, 1.0]).unwrap();
    let flag = Tensor::from_values(DType::Bool, &[], &[1]).unwrap();
    let outputs = session.run_method("read", &[flag.as_ref().unwrap()]).unwrap().to_tensors().unwrap();
    assert_eq!(outputs[0].to_vec::<f64>().unwrap(), [-2.0, -3.0]);
}

#[test]
fn methods_that_do_not_fit_together_are_refused_with_the_cause() {
    let reading = |buffer: &str| format!(r#"%total = buffer "total" {buffer}  {READ}"#).parse::<Program>().unwrap();
    let lowered_alone = depute_tests::reloaded(&lower(&program(READ), &["cpu"]));
    let clashes = [
        ("other", reading("[1.0] : f32[1]"), "the buffer `total` is f32[2] in `add` but f32[1] in `other`"),
        ("other", reading("[1, 2] : i64[2]"), "the buffer `total` is f32[2] in `add` but i64[2] in `other`"),
        ("other", reading("[1.0, 3.0] : f32[2]"), "the buffer `total` starts with other values in `add` than in"),
        ("other", lowered_alone, "`add` writes `total`, but `other` was lowered with that as a constant"),
        ("add", program(READ), "there are two methods `add`"),
    ];
    for (name, other, message) in clashes {
        let error = Package::new([("add", program(ADD)), (name, other)]).unwrap_err().to_string();
        assert!(error.starts_with(message), "{error}");
    }
    let error = counter().method("Read").unwrap_err().to_string();
    assert_eq!(error, "there is no method `Read`; the methods are: add, double, read");
}

/// A linear layer for each seed, on an input of so many rows. Each weight has memory of its own.
fn linears(rows: usize, seeds: &[u64]) -> Program {
    let mut builder = Builder::new();
    let mut x = builder.input("x", depute::ir::TensorType::new(DType::F32, [rows, 256]));
    for seed in seeds {
        let mut values = floats(&mut Rng::with_seed(*seed), DType::F32, &[256, 256]).to_vec::<f64>().unwrap();
        // So that the first bytes tell none apart.
        values[..256 * 16].fill(0.5);
        let weight = builder.constant("w", Tensor::from_values(DType::F32, &[256, 256], &values).unwrap());
        x = builder.call("aten.linear", args![x, weight]).unwrap();
    }
    Program::new(builder.finish(vec![x])).unwrap()
}

#[test]
fn equal_weights_are_stored_and_loaded_once() {
    const WEIGHT_BYTES: usize = 256 * 256 * 4;
    for targets in [&[][..], &["cpu"], &["cpu:regions=per_match"]] {
        let methods = [("long", linears(9, &[1, 2])), ("short", linears(1, &[2, 3, 1]))];
        let package = Package::new(methods.map(|(name, program)| (name, lower(&program, targets)))).unwrap();
        assert_eq!(bytes_of(&package).len() / WEIGHT_BYTES, 3, "{targets:?}");

        let mut addresses = std::collections::BTreeSet::new();
        for (_, program) in package.methods() {
            depute::ir::passes::for_each_storage(program.graph(), |_, storage| {
                addresses.insert(storage.bytes().unwrap().as_ptr());
            });
        }
        assert_eq!(addresses.len(), 3, "{targets:?}");
    }
    assert_eq!(saved(&lower(&linears(1, &[1, 2, 1]), &["cpu"])).len() / WEIGHT_BYTES, 2);
}

#[test]
fn equal_first_values_are_not_tied_in_an_archive_that_is_written_from_an_artifact() {
    let text = r#"%a = buffer "a" [0.0] : f32[1]  %b = buffer "b" [0.0] : f32[1]  %c = buffer "c" [0.0] : f32[1]
        %x = aten.add.Tensor(%a, 1)  %y = aten.add.Tensor(%b, %c)  write %a <- %x  write %b <- %y  return ()"#;
    let mut archive = Vec::new();
    depute::pt2::write(&depute_tests::reloaded(&text.parse().unwrap()), &mut archive).unwrap();
    // The reader refuses state that shares its memory.
    depute::from_storage(&Storage::new(Buffer::copy_of(&archive).unwrap())).unwrap();
}
