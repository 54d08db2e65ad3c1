//! `runner ARTIFACT -i IN -o OUT ...` does what `depute run` does, with no compiler linked. Without arguments it names
//! its instruction set.

use depute::{Backends, runtime, tensor_file};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let Some((artifact, calls)) = arguments.split_first() else {
        println!("{}", depute::cpu::InstructionSet::best().name());
        return Ok(());
    };
    let program = depute::load(artifact)?;
    let names: Vec<String> = program.output_positions().iter().map(usize::to_string).collect();
    let mut session = Backends::default().runtime().load(&program)?.session_with_threads(2)?;
    for [_, input, _, output] in calls.as_chunks().0 {
        let named = tensor_file::read(input)?;
        let inputs = runtime::arrange(&program, &tensor_file::borrow(&named)?)?;
        let results: Vec<_> = names.iter().map(String::as_str).zip(session.run(&inputs)?.iter()).collect();
        tensor_file::write(output, &results)?;
    }
    Ok(())
}
