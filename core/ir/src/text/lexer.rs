use super::is_word_char;
use crate::{Error, Result};

/// Deeper nesting of lists, sizes or bodies is refused, so that parsing cannot overflow the stack.
const DEEPEST: usize = 200;

/// A cursor over the text form. Spaces, line ends and `#` comments separate tokens and mean nothing else.
pub(super) struct Lexer<'a> {
    text: &'a str,
    rest: &'a str,
    depth: usize,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut lexer = Lexer { text, rest: text.trim_start_matches('\u{feff}'), depth: 0 };
        lexer.advance(0);
        lexer
    }

    pub fn error(&self, message: impl ToString) -> Error {
        let consumed = &self.text[..self.text.len() - self.rest.len()];
        Error::Parse { line: consumed.trim_end().matches('\n').count() + 1, message: message.to_string() }
    }

    pub fn expected(&self, what: &str) -> Error {
        let found: String = self.rest.chars().take_while(|character| !character.is_whitespace()).take(20).collect();
        self.error(format!(
            "expected {what}, found {}",
            if found.is_empty() { "the end".into() } else { format!("{found:?}") }
        ))
    }

    pub fn expect_end(&self) -> Result<()> {
        if self.rest.is_empty() { Ok(()) } else { Err(self.expected("the end")) }
    }

    pub fn descend(&mut self) -> Result<()> {
        self.depth += 1;
        if self.depth > DEEPEST { Err(self.error("nested too deeply")) } else { Ok(()) }
    }

    pub fn ascend(&mut self) {
        self.depth -= 1;
    }

    /// Whether the next token is this keyword or punctuation.
    pub fn sees(&self, token: &str) -> bool {
        if token.starts_with(is_word_char) { self.peek_word() == token } else { self.rest.starts_with(token) }
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let seen = self.sees(token);
        if seen {
            self.advance(token.len());
        }
        seen
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    pub fn peek_word(&self) -> &'a str {
        &self.rest[..self.rest.find(|character| !is_word_char(character)).unwrap_or(self.rest.len())]
    }

    pub fn word(&mut self) -> Result<&'a str> {
        match self.peek_word() {
            "" => Err(self.expected("a name")),
            word => Ok(self.advance(word.len())),
        }
    }

    /// The next token if it is a literal `T`, with its sign and exponent.
    pub fn literal<T: std::str::FromStr>(&mut self) -> Option<T> {
        let text = self.peek_literal();
        let value = text.parse().ok()?;
        self.advance(text.len());
        Some(value)
    }

    pub fn peek_literal(&self) -> &'a str {
        let mut previous = 'e';
        let end = self.rest.find(|character: char| {
            let continues = is_word_char(character) || (character == '-' && previous == 'e');
            previous = character;
            !continues
        });
        &self.rest[..end.unwrap_or(self.rest.len())]
    }

    pub fn integer<T: std::str::FromStr>(&mut self) -> Result<T> {
        self.literal().ok_or_else(|| self.expected("an integer"))
    }

    pub fn string(&mut self) -> Result<String> {
        let mut characters = self.rest.strip_prefix('"').ok_or_else(|| self.expected("a quoted string"))?.chars();
        let mut text = String::new();
        loop {
            let character = match characters.next() {
                Some('"') => break,
                Some('\\') => match characters.next() {
                    Some('n') => Some('\n'),
                    Some('x') => {
                        u8::from_str_radix(&characters.by_ref().take(2).collect::<String>(), 16).ok().map(char::from)
                    }
                    other => other,
                },
                other => other,
            };
            text.push(character.ok_or_else(|| self.error("a string is malformed or does not end"))?);
        }
        self.advance(self.rest.len() - characters.as_str().len());
        Ok(text)
    }

    fn advance(&mut self, length: usize) -> &'a str {
        let (token, rest) = self.rest.split_at(length);
        self.rest = rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.split_once('\n').map_or("", |(_, next)| next).trim_start();
        }
        token
    }
}
