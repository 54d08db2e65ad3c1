use crate::error::{ensure, invalid};
use crate::{Arg, DType, Result};

/// An op's name and parameters, in PyTorch's notation.
#[derive(Debug)]
pub struct Schema {
    name: String,
    parameters: Vec<Parameter>,
    returns: String,
}

/// One parameter of an op.
#[derive(Debug)]
pub struct Parameter {
    name: String,
    kind: String,
    default: Option<Arg>,
    keyword_only: bool,
}

impl Parameter {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its type in PyTorch's notation, such as `Tensor?` or `SymInt[2]`; empty for an opaque op.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// Its value when a call leaves it out.
    pub fn default(&self) -> Option<&Arg> {
        self.default.as_ref()
    }

    /// Whether Python must pass it by name.
    pub fn is_keyword_only(&self) -> bool {
        self.keyword_only
    }
}

impl Schema {
    /// Reads one of the table's own schemas, which a test shows to be well formed.
    pub(super) fn parse(text: &str) -> Schema {
        let (signature, returns) = text.rsplit_once(") -> ").unwrap_or((text, ""));
        let (name, list) = signature.split_once('(').unwrap_or((signature, ""));
        let mut parameters = Vec::new();
        let mut keyword_only = false;
        let mut depth = 0;
        let is_separator = |character| {
            depth += i32::from(character == '[') - i32::from(character == ']');
            character == ',' && depth == 0
        };
        for item in list.split(is_separator).map(str::trim) {
            keyword_only |= item == "*";
            let (declaration, default) = item.split_once('=').map_or((item, None), |(left, right)| (left, Some(right)));
            if let Some((kind, name)) = declaration.rsplit_once(' ') {
                let default = default.map(|text| default_value(kind, text));
                parameters.push(Parameter { name: name.to_owned(), kind: kind.to_owned(), default, keyword_only });
            }
        }
        Schema { name: name.to_owned(), parameters, returns: returns.to_owned() }
    }

    pub(super) fn untyped<'a>(name: &str, parameters: impl IntoIterator<Item = &'a str>) -> Schema {
        let parameter =
            |name: &str| Parameter { name: name.to_owned(), kind: String::new(), default: None, keyword_only: false };
        Schema {
            name: name.to_owned(),
            parameters: parameters.into_iter().map(parameter).collect(),
            returns: String::new(),
        }
    }

    /// The op's full name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The parameters in order.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// The position of the parameter with this name.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.parameters.iter().position(|parameter| parameter.name == name)
    }

    /// Whether in PyTorch the results may share memory with an operand. It can hold where PyTorch's schema denies it.
    pub fn returns_view(&self) -> bool {
        self.returns.starts_with("Tensor(a")
    }

    /// Whether a result shares memory only if the op's expansion makes it by views alone. The table writes
    /// `Tensor(a?)`.
    pub(crate) fn returns_view_only_at_times(&self) -> bool {
        self.returns.starts_with("Tensor(a?)")
    }

    /// Whether the result is a list, as opposed to a fixed number of values.
    pub fn returns_list(&self) -> bool {
        self.returns.ends_with("[]")
    }

    /// Puts named arguments in order and fills in the defaults.
    pub fn bind(&self, named: Vec<(&str, Arg)>) -> Result<Vec<Arg>> {
        if self.parameters.iter().map(Parameter::name).eq(named.iter().map(|(name, _)| *name)) {
            return Ok(named.into_iter().map(|(_, arg)| arg).collect());
        }
        let mut args: Vec<Option<Arg>> = self.parameters.iter().map(|parameter| parameter.default.clone()).collect();
        for (name, arg) in named {
            args[self.position(name).ok_or_else(|| invalid!("{} has no parameter `{name}`", self.name))?] = Some(arg);
        }
        args.into_iter()
            .zip(&self.parameters)
            .map(|(arg, parameter)| arg.ok_or_else(|| self.missing(parameter)))
            .collect()
    }

    /// Whether these arguments fit this overload rather than another.
    pub(crate) fn accepts(&self, named: &[(&str, Arg)]) -> bool {
        let takes = |(name, arg): &(&str, Arg)| {
            let parameter = self.position(name).map(|position| &self.parameters[position]);
            parameter.is_some_and(|parameter| !matches!(arg, Arg::Value(_)) || parameter.kind.starts_with("Tensor"))
        };
        named.iter().all(takes) && self.bind(named.to_vec()).is_ok()
    }

    pub(crate) fn complete(&self, mut args: Vec<Arg>) -> Result<Vec<Arg>> {
        for parameter in self.parameters.iter().skip(args.len()) {
            args.push(parameter.default.clone().ok_or_else(|| self.missing(parameter))?);
        }
        self.check_count(args.len()).map(|()| args)
    }

    pub(crate) fn check_count(&self, count: usize) -> Result<()> {
        ensure!(count == self.parameters.len(), "{} takes {} arguments, not {count}", self.name, self.parameters.len());
        Ok(())
    }

    fn missing(&self, parameter: &Parameter) -> crate::Error {
        invalid!("{} needs the argument `{}`", self.name, parameter.name)
    }
}

fn default_value(kind: &str, text: &str) -> Arg {
    if let Some(items) = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        let items = items.split(',').map(str::trim).filter(|item| !item.is_empty());
        return Arg::List(items.map(|item| default_value(kind, item)).collect());
    }
    if let Some(dtype) = DType::from_name(text).filter(|_| kind.starts_with("ScalarType")) {
        return dtype.into();
    }
    match (text, text.parse::<i64>(), text.parse::<f64>()) {
        ("None", ..) => Arg::None,
        ("True" | "False", ..) => Arg::Bool(text == "True"),
        (_, Ok(integer), _) if !kind.starts_with("float") => integer.into(),
        (_, _, Ok(float)) => float.into(),
        _ => text.trim_matches('\'').into(),
    }
}
