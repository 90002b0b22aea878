//! The members of a message that the gateway reads or rewrites. All others pass through unseen.

/// Names the object that contains a field.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Parent {
    Envelope,
    /// This is whichever of `params`, `result` and `error` the message has.
    Body,
    Meta,
}

macro_rules! fields {
    ($($parent:ident { $($field:ident = $key:literal,)* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Field {
            $($($field,)*)*
        }

        impl Field {
            pub const ALL: &[Field] = &[$($(Field::$field,)*)*];

            pub const fn key(self) -> &'static str {
                match self {
                    $($(Field::$field => $key,)*)*
                }
            }

            pub(super) const fn parent(self) -> Parent {
                match self {
                    $($(Field::$field)|* => Parent::$parent,)*
                }
            }
        }

        impl Parent {
            #[inline]
            pub fn find(self, matches: impl Fn(&'static str) -> bool) -> Option<Field> {
                match self {
                    $(Parent::$parent => {
                        $(if matches($key) {
                            return Some(Field::$field);
                        })*
                    })*
                }
                None
            }
        }
    };
}

fields! {
    Envelope {
        Jsonrpc = "jsonrpc",
        Id = "id",
        Method = "method",
        Params = "params",
        Result = "result",
        Error = "error",
    }
    Body {
        Name = "name",
        Uri = "uri",
        Arguments = "arguments",
        Meta = "_meta",
        ProgressToken = "progressToken",
        RequestId = "requestId",
        TaskId = "taskId",
        Task = "task",
        Status = "status",
        Cursor = "cursor",
        IsError = "isError",
        ResultType = "resultType",
        StructuredContent = "structuredContent",
        InputRequests = "inputRequests",
        InputResponses = "inputResponses",
        RequestState = "requestState",
        TtlMs = "ttlMs",
        CacheScope = "cacheScope",
        Ref = "ref",
        Code = "code",
        Message = "message",
        Data = "data",
    }
    Meta {
        MetaProgressToken = "progressToken",
        ProtocolVersion = "io.modelcontextprotocol/protocolVersion",
        ClientInfo = "io.modelcontextprotocol/clientInfo",
        ClientCapabilities = "io.modelcontextprotocol/clientCapabilities",
        LogLevel = "io.modelcontextprotocol/logLevel",
        ServerInfo = "io.modelcontextprotocol/serverInfo",
        SubscriptionId = "io.modelcontextprotocol/subscriptionId",
        RelatedTask = "io.modelcontextprotocol/related-task",
    }
}

impl Field {
    /// Tells which fields can be nested in this one.
    pub(super) fn children(self) -> Option<Parent> {
        match self {
            Self::Params | Self::Result | Self::Error => Some(Parent::Body),
            Self::Meta => Some(Parent::Meta),
            _ => None,
        }
    }
}
