/// Gives an enum the words that name its variants in JSON, in metrics and on screen.
macro_rules! named_enum {
    ($(#[$outer:meta])* $name:ident { $($(#[$inner:meta])* $variant:ident = $word:literal,)+ } $(else $unknown:ident = $unknown_word:literal)?) => {
        $(#[$outer])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $name { $($(#[$inner])* #[serde(rename = $word)] $variant,)+
            $(
                /// A later release sent a word that this one does not know. It is not in `ALL`.
                #[serde(other, rename = $unknown_word)]
                $unknown,
            )?
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// Reads what `as_str` gives.
            #[allow(dead_code)]
            pub fn from_word(word: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|variant| variant.as_str() == word)
            }

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $word,)+
                    $(Self::$unknown => $unknown_word,)? }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                formatter.pad(self.as_str())
            }
        }
    };
}
pub(crate) use named_enum;
