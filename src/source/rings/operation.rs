//! Tells from PyTorch's native frames what it was doing when its pool refused it.

use crate::model::event::Operation;

/// `functions` are mangled names, innermost first.
pub fn of(functions: &[String]) -> Operation {
    let operators: Vec<_> = functions.iter().filter_map(|function| operator(function)).collect();
    let is_for_a_tensor = functions.iter().any(|function| function.contains("empty") || function.contains("resize"));
    // When a workspace is refused, PyTorch catches the error and gives cuDNN's next algorithm a turn.
    let is_in_cudnn = operators.iter().any(|name| name.contains("convolution"));
    Operation {
        name: operators.last().map(|name| without_overload(name).into()),
        can_do_without: is_in_cudnn && !is_for_a_tensor,
    }
}

/// The `linear` of `at::_ops::linear::call`.
fn operator(function: &str) -> Option<&str> {
    let rest = function.strip_prefix("_ZN2at4_ops")?;
    let (length, rest) = rest.split_at(rest.find(|character: char| !character.is_ascii_digit())?);
    rest.get(..length.parse().ok()?)
}

fn without_overload(name: &str) -> &str {
    const OVERLOADS: [&str; 7] = ["_Tensor", "_Scalar", "_dtype", "_int", "_dim", "_memory_format", "_out"];
    let end = OVERLOADS.iter().filter_map(|overload| name.find(overload)).min().filter(|&end| end > 0);
    &name[..end.unwrap_or(name.len())]
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONVOLUTION: [&str; 2] =
        ["_ZN2at4_ops17cudnn_convolution4callERKNS_6TensorE", "_ZN2at4_ops6conv2d4callERKNS_6TensorE"];
    const EMPTY: &str = "_ZN2at6detail10empty_cudaEN3c108ArrayRefIlEE";

    fn read(functions: &[&str]) -> (Option<String>, bool) {
        let operation = of(&functions.iter().map(|&name| name.into()).collect::<Vec<_>>());
        (operation.name, operation.can_do_without)
    }

    #[test]
    fn the_operation_is_the_outermost_operator() {
        assert_eq!(read(&[EMPTY, "_ZN2at4_ops10mul_Tensor4callERKNS_6TensorES4_"]), (Some("mul".into()), false));
        assert_eq!(read(&[]), (None, false));
    }

    #[test]
    fn a_convolution_can_do_without_a_workspace_but_not_without_its_result() {
        assert_eq!(read(&CONVOLUTION), (Some("conv2d".into()), true));
        assert_eq!(read(&[EMPTY, CONVOLUTION[0], CONVOLUTION[1]]), (Some("conv2d".into()), false));
    }
}
